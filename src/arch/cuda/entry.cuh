// Turns a kernel that is written over an `Arch` (arch/kernel.hpp) into a CUDA entry point.
#pragma once

#include "arch/cuda/arch.cuh"

#ifndef __CUDACC_RTC__
#include "arch/cuda/launcher.hpp"
#endif

namespace regard::arch {
using Target = cuda::Arch;
}

namespace regard::cuda {

// Programmatic dependent launch: the launcher lets a kernel that was compiled for sm_90 or later start before
// the stream's earlier work has ended, which hides about 1.5 microseconds. So every kernel begins with this
// wait, unless it says that it `waits_itself`.
template <class Kernel>
REGARD_DEVICE void wait_for_earlier_work() {
  if constexpr (!requires { Kernel::waits_itself; })
    Arch::wait_for_earlier_kernels(requires { Kernel::is_small; });
}

}  // namespace regard::cuda

// Defines the entry point. A kernel that is compiled at run time needs only this.
#define REGARD_ENTRY_POINT(name, ...)                                                             \
  __global__ __launch_bounds__(                                                                   \
      __VA_ARGS__::waves* ::regard::cuda::Arch::wave_size,                                        \
      __VA_ARGS__::resident_blocks) void name(const __grid_constant__ __VA_ARGS__::Params params, \
                                              const int64_t first_block) {                        \
    ::regard::cuda::wait_for_earlier_work<__VA_ARGS__>();                                         \
    __VA_ARGS__::run(params, first_block + blockIdx.x);                                           \
  }

// Defines the entry point, and registers it with the launcher under its name.
#define REGARD_KERNEL(name, ...)                       \
  REGARD_ENTRY_POINT(name, __VA_ARGS__)                \
  [[maybe_unused]] static const bool name##_is_known = \
      ::regard::cuda::add_kernel(#name, reinterpret_cast<const void*>(&(name)), sizeof(__VA_ARGS__::Params))
