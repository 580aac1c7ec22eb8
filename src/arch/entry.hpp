// For a file that instantiates kernels, whichever compiler reads it:
//   REGARD_KERNEL(name, Kernel<arch::Target>);
#pragma once

#ifdef __CUDACC__
#include "arch/cuda/entry.cuh"
#else
#include "arch/emu/entry.hpp"
#endif
