// A serving step mixes decodes with prompts. Another back end's kernels take the prompts. The decode kernels
// take the rest, since they read a cache once for a whole group of heads and split its keys. Both run on the
// whole batch, each with the query lengths of the other's sequences set to 0.
//
// A prompt reads each key many times, so its part of an e4m3 cache is first widened to 16 bits, into pages in
// the workspace. A prompt that finds no room there stays with the decode kernels.
#pragma once

#include "backends/gpu/plan.hpp"

namespace regard::decode {

// For an e4m3 cache: whether `max_seqlen_q` allows a sequence with enough queries to make widening pay.
bool expects_prompts(const Problem& problem);

// Refuses a call whose cache cannot be widened. The caller must also check that the tensors are
// `is_addressable`.
std::optional<Refusal> check_widening(const Call& call, const arch::DeviceLimits& limits);

// With `widens`, `for_prompts` is given a paged cache of q's type, to which it must still apply the descales.
gpu::Kernels plan_mixed_batch(const Problem& problem, const arch::DeviceLimits& limits,
                              gpu::Kernels for_prompts, bool widens);

}  // namespace regard::decode
