// The host's choices for a decode call. They follow from shapes alone, never from a length on the device.
#pragma once

#include "backends/gpu/decode/decode.hpp"
#include "backends/gpu/decode/params.hpp"

namespace regard::gpu::decode {

inline constexpr int32_t most_queries = 16;

Tiling tiling_for(const Problem& problem);

// Packed sequences may be longer than this, and then take several passes.
int32_t queries_per_pass(const Problem& problem);

// For a call with at least one row. Takes the arrays for parts from the workspace.
Params plan(const Problem& problem, const Outputs& outputs, const arch::DeviceLimits& limits,
            Splitting splitting, Workspace& workspace);

}  // namespace regard::gpu::decode
