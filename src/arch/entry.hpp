// For a file that instantiates kernels, whichever compiler reads it:
//   REGARD_KERNEL(name, Kernel<arch::Target>);
#pragma once

#if defined(__HIP__)
#include "arch/hip/entry.hpp"
#elif defined(__CUDACC__)
#include "arch/cuda/entry.cuh"
#else
#include "arch/emu/entry.hpp"
#endif
