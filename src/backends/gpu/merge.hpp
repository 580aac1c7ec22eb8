// The host's side of parts.hpp.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/parts.hpp"

namespace regard::gpu {

// With no buffers yet. The call must be in 16 bits, with rows of out in whole chunks.
Parts lay_out_parts(const Problem& problem, int32_t queries_per_buffer, int wave_size);

void take_buffers(Parts& parts, int64_t buffers, int32_t most_joins, Workspace& workspace);

MergeParams merge_of(const Context& context, const Parts& parts);

// At once, or by the end of the call.
void merge_parts(const Context& context, const Parts& parts);

}  // namespace regard::gpu
