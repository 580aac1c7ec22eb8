#pragma once

#include "arch/cuda/sm90/warp.cuh"

namespace regard::sm90 {

// The address and the size are multiples of 16.
REGARD_SM90 void prefetch_to_l2(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

}  // namespace regard::sm90
