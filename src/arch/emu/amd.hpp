// The emulator as an AMD GPU. It runs the real fragment code of arch/hip over a model of the 16x16x16 matrix
// instructions, whose register maps are those that AMD's Matrix Instruction Calculator prints.
#pragma once

#include "arch/emu/arch.hpp"
#include "arch/hip/fragments.hpp"

namespace regard::emu {

// Lane l holds part of row l % 16 of A, and of column l % 16 of B and D. These give the other coordinate of
// its n-th element, where `group` is l / 16.
template <class Generation>
struct RegisterMap;

template <>
struct RegisterMap<hip::Cdna> {
  static constexpr int depth(int group, int n) { return 4 * group + n; }
  static constexpr int row_of_d(int group, int n) { return 4 * group + n; }
};
template <>
struct RegisterMap<hip::Rdna3> {
  static constexpr int depth(int /*group*/, int n) { return n; }
  static constexpr int row_of_d(int group, int n) { return 2 * n + group; }
};
template <>
struct RegisterMap<hip::Rdna4> {
  static constexpr int depth(int group, int n) { return n / 4 * 8 + 4 * group + n % 4; }
  static constexpr int row_of_d(int group, int n) { return 8 * group + n; }
};

template <class Generation>
struct AmdLanes : Arch<Generation> {
  template <class T>
  static T load_shared(arch::SharedAddress from) {
    if constexpr (sizeof(T) == 2) {
      return static_cast<T>(load_shared<uint32_t>(from & ~2U) >> (from & 2U) * 8);
    } else {
      return Arch<Generation>::template load_shared<T>(from);
    }
  }

 protected:
  using Registers = hip::Packed<Generation::depth>;

  template <class T>
  __attribute__((noinline)) static void matrix_instruction(arch::Sums<Generation>& d, const Registers& a,
                                                           const Registers& b) {
    const Operand left = taken_from(a, places_of_a);
    const Operand right = taken_from(b, places_of_b);
    lane::multiply({&d.at[0][0], &left, &right}, T::dtype, places_of_d);
  }

 private:
  using Map = RegisterMap<Generation>;
  static constexpr int share = Generation::columns;

  // On RDNA3 two lanes hold the same row, and the model reads half of it from each. Which half alternates
  // from row to row, so a wrong value in any register of either lane changes the result.
  static constexpr int first_taken(int lane) {
    return Generation::depth == share ? 0 : (lane / arch::side + lane) % 2 * share;
  }

  static Operand taken_from(const Registers& registers, const Places& places) {
    Operand operand{{}, &places};
    __builtin_memcpy(operand.elements.data(), &registers.word[first_taken(AmdLanes::lane()) / 2], 2 * share);
    return operand;
  }

  static constexpr int depth_of(int n) {
    return Map::depth(n / share / arch::side, first_taken(n / share) + n % share);
  }
  static constexpr Places places_of_a =
      places([](int n) { return n / share % arch::side * arch::side + depth_of(n); });
  static constexpr Places places_of_b =
      places([](int n) { return depth_of(n) * arch::side + n / share % arch::side; });
  static constexpr Places places_of_d = places([](int n) {
    return Map::row_of_d(n / share / arch::side, n % share) * arch::side + n / share % arch::side;
  });
};

template <class Generation>
using AmdArch = hip::WithFragments<AmdLanes<Generation>>;

}  // namespace regard::emu
