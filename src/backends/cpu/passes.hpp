// The two passes. Forward also runs forward mode, and backward the second pass. Each cuts a call into tasks
// for the kernels, in such a way that the results' bits do not depend on the thread count.
#pragma once

#include "backends/cpu/kernels.hpp"

namespace regard::cpu {

// `threads` is the most to use; 0 follows OpenMP.
void run_forward(const Call& call, const Kernels& kernels, int threads);
void run_backward(const Call& call, const Kernels& kernels, int threads);

}  // namespace regard::cpu
