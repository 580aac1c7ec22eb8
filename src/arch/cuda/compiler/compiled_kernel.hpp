// Kernels that are compiled when they are first launched.
#pragma once

#include "arch/cuda/launcher.hpp"

namespace regard::cuda {

// Returns the one kernel that the source defines, for an architecture that `can_compile` accepts. It is
// compiled or read from the disk once, however many threads ask, and then serves every context until the
// process ends.
Kernel& compiled_kernel(std::string_view source, int architecture);

}  // namespace regard::cuda
