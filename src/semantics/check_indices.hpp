#pragma once

#include "semantics/problem.hpp"

namespace regard {

// Throws where an index tensor holds what GPU kernels would have to clamp, or segments that must be runs
// are not. The index tensors must be in host memory; no other tensor is read.
void check_indices(const Problem& problem);

}  // namespace regard
