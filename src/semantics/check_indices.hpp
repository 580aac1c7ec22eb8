// Checks the values of index tensors on the host, and words the faults.
#pragma once

#include <string>

#include "semantics/index_faults.hpp"

namespace regard {

// Throws at the first fault, with its place and the limit. The index tensors must be in host memory.
void check_indices(const Problem& problem);

// The message for a packed fault, as a GPU reports it. It has the sequence and the value, but not the place.
std::string describe(IndexFault fault);

}  // namespace regard
