#pragma once

#include "arch/cuda/arch.cuh"
#include "arch/cuda/sm90/warp.cuh"
#include "backends/gpu/math.hpp"

namespace regard::hopper {

using PreciseMath = gpu::Math<cuda::Arch>;

// With the hardware's own approximations.
struct FastMath : PreciseMath {
  REGARD_SM90 static float tanh(float x) { return sm90::fast_tanh(x); }
  REGARD_SM90 static float log(float x) { return __logf(x); }
};

}  // namespace regard::hopper
