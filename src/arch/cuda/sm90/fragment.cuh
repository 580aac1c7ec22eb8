// A *fragment* is wgmma's accumulator: a matrix of 64 rows, spread over a warpgroup's registers. Each warp
// has 16 rows. A lane has two of those, 8 apart, which are its *halves* 0 and 1. Of every 8 columns it has
// the two that start at `lane_column()`.
#pragma once

#include <type_traits>

#include "arch/cuda/pack.cuh"
#include "arch/cuda/sm90/warp.cuh"
#include "base/dtype.hpp"

namespace regard::sm90 {

inline constexpr int group_rows = 64;
inline constexpr int warp_rows = 16;

REGARD_SM90 int lane_column() { return lane() % 4 * 2; }
// The lane's row among its warp's 16. `half` is 0 or 1.
REGARD_SM90 int lane_row(int half) { return lane() / 4 + 8 * half; }

// For a lane's value i: which of the lane's two rows it is in, and its column minus `lane_column()`.
REGARD_SM90 constexpr int half_of(int i) { return i / 2 % 2; }
REGARD_SM90 constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Calls body(i) for i from 0 to Count, unrolled, since registers cannot be indexed at run time.
template <int Count, class Body>
REGARD_SM90 void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < Count; ++i) body(i);
}

template <int Columns>
struct Fragment {
  static constexpr int size = Columns / 2;
  float value[size];

  REGARD_SM90 float& operator[](int i) { return value[i]; }
  REGARD_SM90 float operator[](int i) const { return value[i]; }

  // The lane's values in the nth 8 columns.
  REGARD_SM90 float4 four(int n) const {
    return {value[4 * n], value[4 * n + 1], value[4 * n + 2], value[4 * n + 3]};
  }
  REGARD_SM90 void set_four(int n, float4 to) {
    value[4 * n] = to.x, value[4 * n + 1] = to.y, value[4 * n + 2] = to.z, value[4 * n + 3] = to.w;
  }

  // A slice is 16 columns: the depth of one wgmma instruction.
  static constexpr int slices = Columns / 16;

  template <class Body>
  REGARD_SM90 void each_in(int slice, Body body) {
    unrolled<8>([&](int k) { body(value[8 * slice + k], 8 * slice + k); });
  }

  REGARD_SM90 void pin(int slice) {
    each_in(slice, [](float& x, int) { pin_value(x); });
  }

  template <class Body>
  REGARD_SM90 void each(Body body) {
    unrolled<size>([&](int i) { body(value[i], i); });
  }

  REGARD_SM90 void scale_rows(const float (&factor)[2]) {
    each([&](float& x, int i) { x *= factor[half_of(i)]; });
  }

  // The asm is volatile, since the compiler might make plain zeros early, in a second set of registers.
  REGARD_SM90 void clear() {
    each([](float& x, int) { asm volatile("mov.f32 %0, 0f00000000;" : "=f"(x)); });
  }

  // The compiler does not know that a product runs on after its instruction. This keeps it from moving
  // reads and writes across the fence before the product or the wait after it.
  REGARD_SM90 void pin() {
    each([](float& x, int) { pin_value(x); });
  }
};

using cuda::pack_pair;

template <class Element>
REGARD_SM90 float unpack(uint32_t pair, int which) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return __uint_as_float(which == 0 ? pair << 16 : pair & 0xFFFF0000U);
  } else {
    float value = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair >> 16 * which)));
    return value;
  }
}

// The dot product of two vectors of eight 16-bit values.
template <class Element>
REGARD_SM90 float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w};
  const uint32_t right[] = {b.x, b.y, b.z, b.w};
  float sum = 0;
  unrolled<8>([&](int k) {
    sum = fmaf(unpack<Element>(left[k / 2], k % 2), unpack<Element>(right[k / 2], k % 2), sum);
  });
  return sum;
}

// The same layout in 16 bits, two values to a register: the left operand of a product.
template <class Element, int Columns>
struct PackedFragment {
  static constexpr int size = Columns / 4;
  uint32_t pair[size];

  REGARD_SM90 void pack(const Fragment<Columns>& from, int slice) {
    unrolled<4>([&](int k) {
      const int i = 4 * slice + k;
      pair[i] = pack_pair<Element>(from[2 * i], from[2 * i + 1]);
      asm volatile("" : "+r"(pair[i])::"memory");
    });
  }

  REGARD_SM90 void pin() {
    unrolled<size>([&](int i) { asm volatile("" : "+r"(pair[i])::"memory"); });
  }
};

// These two reduce over the four lanes that share a row.
template <class Number>
REGARD_SM90 Number row_max(Number x) {
  x = max(x, __shfl_xor_sync(all_lanes, x, 1));
  return max(x, __shfl_xor_sync(all_lanes, x, 2));
}

REGARD_SM90 float row_sum(float x) {
  x += __shfl_xor_sync(all_lanes, x, 1);
  return x + __shfl_xor_sync(all_lanes, x, 2);
}

// Writes the first `columns` (a multiple of 8) of one of the lane's rows, times `scale`. The row's four
// lanes first trade pairs, so that each stores 16 bytes at once. All lanes must call.
template <class Element, int Columns>
REGARD_SM90 void store_row(const Fragment<Columns>& from, int half, float scale, Element* row, int columns) {
  const int me = lane();
  const auto trade = [&](uint32_t& a, uint32_t& b, int distance) {
    const bool upper = (me & distance) != 0;
    const uint32_t received = __shfl_xor_sync(all_lanes, upper ? a : b, distance);
    a = upper ? received : a;
    b = upper ? b : received;
  };
  const int first = 4 * lane_column();
  unrolled<ceil_div(Columns, 32)>([&](int chunk) {
    uint32_t pair[4];
    unrolled<4>([&](int k) {
      const int i = 16 * chunk + 4 * k + 2 * half;
      pair[k] = i < from.size ? pack_pair<Element>(from[i] * scale, from[i + 1] * scale) : 0;
    });
    trade(pair[0], pair[1], 1);
    trade(pair[2], pair[3], 1);
    trade(pair[0], pair[2], 2);
    trade(pair[1], pair[3], 2);
    const int column = 32 * chunk + first;
    if (column < columns)
      __stcg(reinterpret_cast<uint4*>(row + column), {pair[0], pair[1], pair[2], pair[3]});
  });
}

template <int Columns>
REGARD_SM90 void store_row(const Fragment<Columns>& from, int half, float scale, float* row, int columns) {
  float2* mine = reinterpret_cast<float2*>(row + lane_column());
  unrolled<Columns / 8>([&](int block) {
    const float2 pair{from[4 * block + 2 * half] * scale, from[4 * block + 2 * half + 1] * scale};
    if (8 * block < columns) __stcg(mine + 4 * block, pair);
  });
}

}  // namespace regard::sm90
