#pragma once

#include <type_traits>

#include "base/dtype.hpp"

namespace regard::cuda {

// Two 16-bit elements in one register, rounded to nearest even.
template <class Element>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair = 0;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace regard::cuda
