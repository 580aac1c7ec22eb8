// Vectors of the instruction set that REGARD_ISA names, and what the compiler does well with them unaided.
//
// Everything compiled for one instruction set lives in a namespace of that name, so that the linker never
// takes one set's copy of a function for another's.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "arch/simd/isa.hpp"
#include "base/dtype.hpp"

namespace regard::simd::REGARD_ISA {

inline constexpr Isa isa = Isa::REGARD_ISA;
inline constexpr int lanes = isa >= Isa::avx512 ? 16 : isa == Isa::avx2 ? 8 : 4;
inline constexpr int registers = isa == Isa::avx2 || isa == Isa::baseline ? 16 : 32;

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Bits = uint32_t __attribute__((vector_size(4 * lanes)));
using Halves = uint16_t __attribute__((vector_size(2 * lanes)));

struct WideProduct {
  Bits low, high;
};

// Only the address's element alignment is assumed.
template <class Vector>
REGARD_INLINE Vector load(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof(Vector));
  return value;
}

template <class Vector>
REGARD_INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof(Vector));
}

// Calls `step` with each of 0 to count - 1, as a constant.
template <int count, class Step>
REGARD_INLINE void unrolled(Step step) {
  [&]<int... index>(std::integer_sequence<int, index...>) __attribute__((always_inline)) {
    (step(std::integral_constant<int, index>{}), ...);
  }(std::make_integer_sequence<int, count>{});
}

// The vector whose lane n is `value(n)`.
template <class Vector, class Value>
REGARD_INLINE Vector generate(Value value) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return Vector{value(lane)...};
  }(std::make_integer_sequence<int, lanes>{});
}

// Subtracting zero changes no number, not even -0, so only the broadcast is left.
REGARD_INLINE Floats splat(float value) { return value - Floats{}; }
REGARD_INLINE Ints splat(int32_t value) { return value - Ints{}; }
REGARD_INLINE Bits splat(uint32_t value) { return value - Bits{}; }

REGARD_INLINE Ints lane_numbers() {
  return generate<Ints>([](int lane) { return lane; });
}

// Lane n of the result is lane `source(n)` of a and b laid end to end.
template <class Vector, class Source>
REGARD_INLINE Vector shuffle(Vector a, Vector b, Source /*source*/) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return __builtin_shufflevector(a, b, Source{}(lane)...);
  }(std::make_integer_sequence<int, lanes>{});
}

// From the 64-bit products of the even lanes and of the odd lanes.
REGARD_INLINE WideProduct join_products(Bits even, Bits odd) {
  return {shuffle(even, odd, [](int lane) { return lane % 2 == 0 ? lane : lanes + lane - 1; }),
          shuffle(even, odd, [](int lane) { return lane % 2 == 0 ? lane + 1 : lanes + lane; })};
}

// Joins all lanes with `combine`, as a tree.
template <int distance = lanes / 2, class Vector, class Combine>
REGARD_INLINE auto reduce(Vector x, Combine combine) {
  if constexpr (distance == 0) {
    return x[0];
  } else {
    const Vector partner = shuffle(x, x, [](int lane) { return lane ^ distance; });
    return reduce<distance / 2>(combine(x, partner), combine);
  }
}

REGARD_INLINE float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

// The sums of four vectors, in the first four lanes. Each comes from the same tree of additions.
REGARD_INLINE Floats sums_of_four(const Floats (&x)[4]) {
  // Within each four lanes, the two halves of one are added, and so are those of the other.
  const auto fold = [](Floats a, Floats b) {
    return shuffle(a, b, [](int lane) { return lane / 4 * 4 + lane % 4 / 2 + lane % 2 * lanes; }) +
           shuffle(a, b, [](int lane) { return lane / 4 * 4 + lane % 4 / 2 + lane % 2 * lanes + 2; });
  };
  Floats sums = fold(fold(x[0], x[2]), fold(x[1], x[3]));
  if constexpr (lanes > 8) sums += shuffle(sums, sums, [](int lane) { return (lane + 8) % lanes; });
  if constexpr (lanes > 4) sums += shuffle(sums, sums, [](int lane) { return (lane + 4) % lanes; });
  return sums;
}

// Transposes a square, by swapping the off-diagonal blocks of ever smaller squares.
template <int size = lanes / 2, class Vector>
REGARD_INLINE void transpose(Vector (&rows)[lanes]) {
  if constexpr (size > 0) {
#pragma GCC unroll 16
    for (int row = 0; row < lanes; ++row) {
      if ((row & size) != 0) continue;
      const Vector a = rows[row];
      const Vector b = rows[row + size];
      rows[row] = shuffle(a, b, [](int lane) { return (lane & size) == 0 ? lane : lanes + lane - size; });
      rows[row + size] =
          shuffle(a, b, [](int lane) { return (lane & size) == 0 ? lane + size : lanes + lane; });
    }
    transpose<size / 2>(rows);
  }
}

}  // namespace regard::simd::REGARD_ISA
