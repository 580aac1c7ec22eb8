// The two sets of float functions that the shared score arithmetic (semantics/scores.hpp) can run on.
#pragma once

#include "arch/cuda/arch.cuh"
#include "arch/cuda/sm90/warp.cuh"
#include "backends/gpu/math.hpp"

namespace regard::hopper {

using PreciseMath = gpu::Math<cuda::Arch>;

// Takes tanh and log from the hardware's approximate instructions.
struct FastMath : PreciseMath {
  REGARD_SM90 static float tanh(float x) { return sm90::fast_tanh(x); }
  REGARD_SM90 static float log(float x) { return __logf(x); }
};

}  // namespace regard::hopper
