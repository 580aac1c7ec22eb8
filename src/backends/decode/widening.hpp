// A prompt reads each key many times, so it pays to widen its part of an e4m3 cache once, in the workspace,
// for a 16-bit kernel. The decode kernels take the other sequences, and any prompt that finds no room.
#pragma once

#include "backends/gpu/plan.hpp"

namespace regard::decode {

// Whether the hint allows a sequence that long, and a 16-bit kernel that is worth its while.
bool expects_prompts(const Problem& problem);

// Apart from the tensors' alignment, which must be as the decode kernels want it.
std::optional<Refusal> check_widening(const Call& call, const arch::DeviceLimits& limits);

// `for_prompts` gets a paged cache of q's type, and the descales.
gpu::Kernels plan_widening(const Problem& problem, const arch::DeviceLimits& limits,
                           gpu::Kernels for_prompts);

}  // namespace regard::decode
