// Forward with 8-bit products, on q, k and v in e4m3 or on 16-bit ones that it quantises. See kernel.cuh.
#pragma once

#include "backends/hopper/eight_bit/choice.hpp"

namespace regard::hopper::eight_bit {

// For a call that `is_chosen`.
Plan plan(const Call& call);

}  // namespace regard::hopper::eight_bit
