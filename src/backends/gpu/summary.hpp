// Masks and scattered segments, summed up by blocks, so that kernels can tell hidden and whole tiles at a
// glance; and the lists of a block-sparse mask.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/visibility.hpp"

namespace regard::gpu {

// A kernel that owns queries, or keys, may also want the mask as bits.
struct MaskBitsWanted {
  bool by_query = false;
  bool by_key = false;
  bool lists_by_key = false;  // of a block-sparse mask alone. Those by query are always made
};

VisibilitySummary summarise_visibility(const Context& context, MaskBitsWanted wanted = {});

}  // namespace regard::gpu
