// Kernels as CUDA entry points.
#pragma once

#include "arch/cuda/arch.cuh"
#include "arch/cuda/launcher.hpp"

namespace regard::arch {
using Target = cuda::Arch;
}

#define REGARD_KERNEL(name, ...)                                                                  \
  __global__ __launch_bounds__(                                                                   \
      __VA_ARGS__::waves* ::regard::cuda::Arch::wave_size,                                        \
      __VA_ARGS__::resident_blocks) void name(const __grid_constant__ __VA_ARGS__::Params params, \
                                              const int64_t first_block) {                        \
    __VA_ARGS__::run(params, first_block + blockIdx.x);                                           \
  }                                                                                               \
  [[maybe_unused]] static const bool name##_is_known =                                            \
      ::regard::cuda::add_kernel(#name, reinterpret_cast<const void*>(&(name)), sizeof(__VA_ARGS__::Params))
