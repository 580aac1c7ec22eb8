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

Tiling tiling_for(const Problem& problem);

bool has_short_window(const Problem& problem);

// By the hint, for packed queries. A sequence that it understates takes several sweeps.
int32_t longest_queries(const Problem& problem);

// At least 1.
int32_t queries_in_a_tile(const Problem& problem, Tiling tiling);
inline int32_t queries_in_a_tile(const Problem& problem) {
  return queries_in_a_tile(problem, tiling_for(problem));
}

// For a call with at least one row. It fills in all but the outputs and the buffers. A longer sequence takes
// several sweeps.
Params choose_schedule(const Problem& problem, Tiling tiling, int32_t queries_per_sweep,
                       const arch::DeviceLimits& limits, Splitting splitting);

void take_parts(Params& params, Workspace& workspace);

}  // namespace regard::decode
