#pragma once

#include <span>

#include "semantics/segments.hpp"

namespace regard {

// Resolves one batch entry of a segmented problem whose index tensors are in host memory. Each span must
// have room for its side's length; what it has beyond that becomes padding. It allocates, so it may throw.
void resolve_segments(const Problem& problem, int32_t batch, std::span<SegmentToken> queries,
                      std::span<SegmentToken> keys);

}  // namespace regard
