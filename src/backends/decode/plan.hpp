// The host's choices for a decode call. They follow from shapes alone, never from a length on the device.
#pragma once

#include "arch/launcher.hpp"
#include "backends/decode/params.hpp"
#include "backends/gpu/copies.hpp"
#include "base/workspace.hpp"

namespace regard::decode {

inline constexpr int32_t most_queries = gpu::few_queries;

// Whether several blocks share a sequence's keys. Only tests force it.
enum class Splitting : uint8_t { automatic, always, never };

// The tiling of the usual kernel, which takes any call.
Tiling tiling_for(const Problem& problem);

// That tiling, or its solo form where that is faster.
Tiling fastest_tiling(const Problem& problem, const arch::DeviceLimits& limits);

// The most keys that so many neighbouring queries see between them.
int32_t most_keys_seen(const Problem& problem, int32_t queries);

// Whether a query sees so few keys that arithmetic, and not memory, bounds the kernel.
bool has_short_window(const Problem& problem);

// The most queries expected of a sequence. For packed queries it trusts `max_seqlen_q`; a sequence that is
// longer still runs, in several sweeps.
int32_t longest_queries(const Problem& problem);

// How many queries, with all the heads of their group, fit in one head tile. It is at least 1.
int32_t queries_in_a_tile(const Problem& problem, Tiling tiling);
inline int32_t queries_in_a_tile(const Problem& problem) {
  return queries_in_a_tile(problem, tiling_for(problem));
}

// Fills in all the parameters but the outputs and the buffers. The call must have at least one row. A
// sequence with more than `queries_per_sweep` queries takes several sweeps.
Params choose_schedule(const Problem& problem, Tiling tiling, int32_t queries_per_sweep,
                       const arch::DeviceLimits& limits, Splitting splitting);

// Takes the buffers for split sweeps from the workspace, if the schedule can split any.
void take_parts(Params& params, Workspace& workspace);

}  // namespace regard::decode
