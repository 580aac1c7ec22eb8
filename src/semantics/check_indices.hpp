#pragma once

#include <string>

#include "semantics/index_faults.hpp"

namespace regard {

// Throws at the first fault, with its place and the limit. The index tensors must be in host memory.
void check_indices(const Problem& problem);

// For a fault that a GPU has reported, which tells neither.
std::string describe(IndexFault fault);

}  // namespace regard
