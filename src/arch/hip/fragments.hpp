// Products of fragments on AMD's matrix units, in terms that both a GPU and the emulator can run.
//
// The instructions compute D += A * B with part of a column of D in each lane. So a result can become the
// next product's B without a shuffle, but not its A, whereas attention needs P as the left operand of P * v.
// Every product is therefore made transposed: `Right` is A, `Left` is B, and a lane holds neighbouring
// columns of one row of the sums.
#pragma once

#include "arch/kernel.hpp"

namespace regard::hip {

// Each group of 16 lanes holds a quarter or a half of every row.
template <int WaveSize>
struct RowLayout {
  static constexpr int wave_size = WaveSize;
  static constexpr int rows = 1;
  static constexpr int columns = arch::side * arch::side / WaveSize;
  static constexpr int row_lanes = WaveSize - arch::side;

  REGARD_INLINE static constexpr int first_row(int lane) { return lane & 15; }
  REGARD_INLINE static constexpr int first_column(int lane) { return (lane >> 4) * columns; }
  REGARD_INLINE static constexpr int row_step(int /*r*/) { return 0; }
  REGARD_INLINE static constexpr int column_step(int c) { return c; }
};

// `depth` is how many elements of an operand a lane holds.
struct Cdna : RowLayout<64> {
  static constexpr const char* name = "cdna";
  static constexpr int depth = 4;
};
struct Rdna3 : RowLayout<32> {
  static constexpr const char* name = "rdna3";
  static constexpr int depth = 16;
};
// RDNA4's instruction orders an operand's depth differently. That does not matter, since A and B share the
// order.
struct Rdna4 : RowLayout<32> {
  static constexpr const char* name = "rdna4";
  static constexpr int depth = 8;
};

// The build names one for each file of kernels.
#if defined(REGARD_CDNA)
using Generation = Cdna;
#elif defined(REGARD_RDNA3)
using Generation = Rdna3;
#elif defined(REGARD_RDNA4)
using Generation = Rdna4;
#endif

template <int Elements>
struct alignas(lesser(2 * Elements, arch::Chunk::bytes)) Packed {
  uint32_t word[Elements / 2];
};

// Adds the operations on fragments to `Lanes`, which makes a whole Arch. `Lanes` must have the rest of what
// arch/cuda/arch.cuh lists, a 16-bit `load_shared`, and `matrix_instruction<T>(d, a, b)`.
template <class Lanes>
struct WithFragments : Lanes {
  using Layout = Lanes::Layout;
  using Sums = arch::Sums<Layout>;
  using Left = Packed<Layout::depth>;
  using Right = Packed<Layout::depth>;

  REGARD_DEVICE static Left load_left(arch::SharedFragment from) { return load_row(from, own_row()); }
  REGARD_DEVICE static Right load_right(arch::SharedFragment from) { return load_row(from, row_of_a()); }

  REGARD_DEVICE static Right load_right_transposed(arch::SharedFragment from) {
    const auto load = [&](int n) -> uint32_t {
      return Lanes::template load_shared<uint16_t>(rows_below(from, n).at(own_column(), row_of_a()));
    };
    Part part;
    REGARD_UNROLL
    for (int n = 0; n < Layout::columns; n += 2) part.word[n / 2] = load(n) | load(n + 1) << 16;
    return to_operand(part);
  }

  template <class T>
  REGARD_DEVICE static Left to_left(const Sums& sums) {
    return to_operand(rounded<T>(sums));
  }

  REGARD_DEVICE static Right widen_bytes(Right pairs, int byte) {
    REGARD_UNROLL
    for (uint32_t& word : pairs.word)
      word = Lanes::widen_pair((word >> 8 * byte & 0xFFU) | (word >> (8 * byte + 8) & 0xFF00U), 0);
    return pairs;
  }

  template <class T>
  REGARD_DEVICE static void store_fragment(arch::SharedFragment to, const Sums& sums) {
    Lanes::store_shared(to.at(own_row(), own_column()), rounded<T>(sums));
  }

  template <class T>
  REGARD_DEVICE static void multiply(Sums& sums, const Left& left, const Right& right) {
    Lanes::template matrix_instruction<T>(sums, right, left);
  }

 private:
  // A lane's share of a row.
  using Part = Packed<Layout::columns>;
  // RDNA3 wants the same whole row of an operand in lanes n and n + 16.
  static constexpr bool whole_rows = Layout::depth == arch::side;

  REGARD_DEVICE static int own_row() { return Layout::first_row(Lanes::lane()); }
  REGARD_DEVICE static int own_column() { return Layout::first_column(Lanes::lane()); }

  // RDNA3 deals the rows of D to the wave's halves in turn. Loading A in the inverse order undoes that.
  REGARD_DEVICE static int row_of_a() { return whole_rows ? (own_row() & 1) * 8 + own_row() / 2 : own_row(); }

  // The same fragment, `n` rows further down. It is valid only for row numbers that share no bits with `n`,
  // and lets the compiler reach all those rows from one address and constants.
  REGARD_DEVICE static arch::SharedFragment rows_below(arch::SharedFragment from, uint32_t n) {
    return {from.first_row + n * arch::SharedFragment::row_bytes, from.column_bytes ^ n * arch::Chunk::bytes};
  }

  REGARD_DEVICE static Left load_row(arch::SharedFragment from, int row) {
    const auto load = [&](int column) { return Lanes::template load_shared<Part>(from.at(row, column)); };
    if constexpr (whole_rows) {
      const Part halves[] = {load(0), load(Layout::columns)};
      Left operand;
      __builtin_memcpy(&operand, halves, sizeof(operand));
      return operand;
    } else {
      return load(own_column());
    }
  }

  template <class T>
  REGARD_DEVICE static Part rounded(const Sums& sums) {
    Part part;
    REGARD_UNROLL
    for (int c = 0; c < Layout::columns; c += 2) {
      part.word[c / 2] = Lanes::template pack<T>(sums.at[0][c], sums.at[0][c + 1]);
    }
    return part;
  }

  REGARD_DEVICE static Left to_operand(const Part& part) {
    if constexpr (whole_rows) {
      constexpr int words = Layout::columns / 2;
      Left operand;
      REGARD_UNROLL
      for (int n = 0; n < words; ++n) {
        const uint32_t other = Lanes::shuffle_xor(part.word[n], Layout::row_lanes);
        operand.word[n] = own_column() == 0 ? part.word[n] : other;
        operand.word[words + n] = own_column() == 0 ? other : part.word[n];
      }
      return operand;
    } else {
      return part;
    }
  }
};

}  // namespace regard::hip
