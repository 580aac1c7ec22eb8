// Selects `arch::Target` and REGARD_KERNEL for the compiler at hand: HIP, CUDA, or the host's for the
// emulator. A file instantiates a kernel with
//   REGARD_KERNEL(name, Kernel<arch::Target>);
#pragma once

#if defined(__HIP__)
#include "arch/hip/entry.hpp"
#elif defined(__CUDACC__)
#include "arch/cuda/entry.cuh"
#else
#include "arch/emu/entry.hpp"
#endif
