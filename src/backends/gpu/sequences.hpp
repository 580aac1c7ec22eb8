// The small kernels that deal with index tensors before and after attention, so that the host need not read
// them.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/finish_kernel.hpp"

namespace regard::gpu {

// Repairs the offsets of the context's call, and resolves its segments.
SequenceChecks prepare_sequences(Context& context);

// Writes the rows of results that are no sequence's tokens, and all rows of a sequence that has a bad index
// value. Such a value is reported in `pending`, which is host memory. It also does the last merge.
void finish_sequences(const Context& context, const SequenceChecks& checks, IndexFault* pending);

}  // namespace regard::gpu
