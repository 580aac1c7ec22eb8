// A serving step mixes decodes with prompts. The decode kernels take its short sequences, since they read a
// cache once for a whole group of heads and split its keys.
#pragma once

#include "backends/gpu/plan.hpp"

namespace regard::tile {

bool is_mixed_batch(const Call& call, const arch::DeviceLimits& limits);

// `for_long` gets the other sequences.
gpu::Kernels plan_mixed_batch(const Problem& problem, const arch::DeviceLimits& limits,
                              gpu::Kernels for_long);

}  // namespace regard::tile
