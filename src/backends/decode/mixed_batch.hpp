// A serving step mixes decodes with prompts. Another back end's kernels take the prompts, and the decode
// kernels the rest, since they read a cache once for a whole group of heads and split its keys.
//
// A prompt reads each key many times, so it pays to widen its part of an e4m3 cache once, in the workspace.
// One that finds no room there stays with the decode kernels.
#pragma once

#include "backends/gpu/plan.hpp"

namespace regard::decode {

// For an e4m3 cache: whether the hint allows a sequence that is worth widening for.
bool expects_prompts(const Problem& problem);

// Apart from the tensors' alignment, which must be as the decode kernels want it.
std::optional<Refusal> check_widening(const Call& call, const arch::DeviceLimits& limits);

// If it `widens`, then `for_prompts` gets a paged cache of q's type, and the descales.
gpu::Kernels plan_mixed_batch(const Problem& problem, const arch::DeviceLimits& limits,
                              gpu::Kernels for_prompts, bool widens);

}  // namespace regard::decode
