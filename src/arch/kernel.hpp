// The portable form of a GPU kernel. A kernel is written for one lane, over an `Arch` type that stands for
// the machine. arch/cuda/arch.cuh lists the operations, and every other Arch has those that its kernels use.
//
// A *wave* is a CUDA warp or an AMD wavefront, and a *lane* is one of its threads. A *fragment* is a 16x16
// matrix spread over a wave's registers, and `Sums` are a product's accumulators. A *chunk* is 16 aligned
// bytes, which one instruction moves.
//
// A kernel is a class template over Arch with
//   using Params = ...;                          // plain data
//   static constexpr int waves, resident_blocks; // a block's size, and how many share a multiprocessor
//   static constexpr bool is_small;              // optional: the next kernel may start beside this one
//   static constexpr bool waits_itself;          // optional: it calls Arch::wait_for_earlier_kernels
//   static void run(const Params&, int64_t block);
// arch/entry.hpp gives it a name, by which a `Launcher` starts it. The two optional members steer
// programmatic dependent launch; see arch/cuda/entry.cuh.
#pragma once

#include "base/dtype.hpp"

#if defined(__CUDACC__) || defined(__HIP__)
#define REGARD_UNROLL _Pragma("unroll")
#define REGARD_NO_UNROLL _Pragma("unroll 1")
#else
#define REGARD_UNROLL
#define REGARD_NO_UNROLL
#endif

namespace regard::arch {

// Matrices are multiplied in square fragments of this side.
inline constexpr int side = 16;

// A layout says which elements of a fragment of sums a lane holds: those at
// (first_row(lane) + row_step(r), first_column(lane) + column_step(c)) for r < rows and c < columns.
// The two terms of each sum share no bits. Lanes whose numbers differ only in the bits `row_lanes` hold the
// same rows. This layout is that of NVIDIA's mma.sync.
struct MmaLayout {
  static constexpr const char* name = "mma";
  static constexpr int wave_size = 32;
  static constexpr int rows = 2;
  static constexpr int columns = 4;
  static constexpr int row_lanes = 0b11;

  REGARD_INLINE static constexpr int first_row(int lane) { return lane >> 2; }
  REGARD_INLINE static constexpr int first_column(int lane) { return (lane & 3) * 2; }
  REGARD_INLINE static constexpr int row_step(int r) { return r * 8; }
  REGARD_INLINE static constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }
};

// One lane's part of a fragment of float32 sums.
template <class Layout>
struct Sums {
  float at[Layout::rows][Layout::columns];
};

// What one vector load, store or asynchronous copy moves.
struct alignas(16) Chunk {
  static constexpr int bytes = 16;
  uint32_t word[4];
};

// A byte offset in the block's shared memory.
using SharedAddress = uint32_t;

// One fragment of a `SharedMatrix`.
struct SharedFragment {
  static constexpr uint32_t row_bytes = 128;
  SharedAddress first_row;
  uint32_t column_bytes;

  REGARD_INLINE constexpr SharedAddress at(uint32_t row, uint32_t column) const {
    return first_row + ((row * row_bytes + column * 2) ^ ((row & 7) * Chunk::bytes) ^ column_bytes);
  }
};

inline constexpr int panel_columns = 64;

REGARD_INLINE constexpr uint32_t shared_matrix_bytes(int rows, int columns) {
  return ceil_div(columns, panel_columns) * rows * SharedFragment::row_bytes;
}

// A matrix of 16-bit elements in shared memory, stored as panels of 64 columns. It has the 128-byte swizzle:
// a chunk's place in its row is XORed with the row's number, so eight rows of one column lie in different
// banks.
template <int Rows, int Columns>
struct SharedMatrix {
  static constexpr uint32_t panel_bytes = shared_matrix_bytes(Rows, panel_columns);
  static constexpr uint32_t bytes = shared_matrix_bytes(Rows, Columns);
  SharedAddress start;

  // `row` is a multiple of 8, and `column` one of 16.
  REGARD_INLINE constexpr SharedFragment fragment(uint32_t row, uint32_t column) const {
    return {start + column / panel_columns * panel_bytes + row * SharedFragment::row_bytes,
            column % panel_columns * 2};
  }

  REGARD_INLINE constexpr SharedAddress at(uint32_t row, uint32_t column) const {
    return fragment(0, column / panel_columns * panel_columns).at(row, column % panel_columns);
  }
};

struct Sum {
  template <class T>
  REGARD_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Least {
  REGARD_INLINE int32_t operator()(int32_t a, int32_t b) const { return lesser(a, b); }
};

struct Greatest {
  REGARD_INLINE int32_t operator()(int32_t a, int32_t b) const { return greater(a, b); }
  REGARD_INLINE float operator()(float a, float b) const { return __builtin_fmaxf(a, b); }
};

// An all-reduce over the lanes whose numbers differ only in the bits `Lanes`; by default, over the whole
// wave.
template <class Arch, int Lanes = Arch::wave_size - 1, class T, class Join>
REGARD_DEVICE T reduce(T value, Join join) {
  REGARD_UNROLL
  for (int bit = 1; bit <= Lanes; bit *= 2) {
    if ((Lanes & bit) != 0) value = join(value, bits_as<T>(Arch::shuffle_xor(bits_as<uint32_t>(value), bit)));
  }
  return value;
}

// `Arch::shuffle` for 64 bits.
template <class Arch>
REGARD_DEVICE int64_t shuffle_wide(int64_t value, int lane) {
  const auto bits = static_cast<uint64_t>(value);
  const uint64_t low = Arch::shuffle(static_cast<uint32_t>(bits), lane);
  const uint64_t high = Arch::shuffle(static_cast<uint32_t>(bits >> 32), lane);
  return static_cast<int64_t>(high << 32 | low);
}

// The inclusive prefix sum over a wave's lanes.
template <class Arch>
REGARD_DEVICE int64_t sum_up_to_lane(int64_t value) {
  REGARD_UNROLL
  for (int distance = 1; distance < Arch::wave_size; distance *= 2) {
    const int64_t earlier = shuffle_wide<Arch>(value, greater(Arch::lane() - distance, 0));
    if (Arch::lane() >= distance) value += earlier;
  }
  return value;
}

}  // namespace regard::arch
