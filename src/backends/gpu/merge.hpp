// The host's side of parts.hpp.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/parts.hpp"

namespace regard::gpu {

// The layout of the buffers, with no memory yet. The call's out must be in 16 bits, with rows of whole
// chunks.
Parts lay_out_parts(const Problem& problem, int32_t queries_per_buffer, int wave_size);

void take_buffers(Parts& parts, int64_t buffers, int32_t most_joins, Workspace& workspace);

MergeParams merge_of(const Context& context, const Parts& parts);

// Queues the merge, or leaves it to the call's last kernel where `Parts::checks_passed` allows that.
void merge_parts(const Context& context, const Parts& parts);

}  // namespace regard::gpu
