// The two passes, each of which also runs its own tangent. They cut a call into tasks for the kernels, in a
// way that no thread count changes a bit of.
#pragma once

#include "backends/cpu/kernels.hpp"

namespace regard::cpu {

// `threads` is the most to use; 0 follows OpenMP.
void run_forward(const Call& call, const Kernels& kernels, int threads);
void run_backward(const Call& call, const Kernels& kernels, int threads);

}  // namespace regard::cpu
