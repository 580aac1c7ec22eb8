// Masks and scattered segments, summed up by blocks, so that kernels can tell hidden and whole tiles at a
// glance.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/visibility.hpp"

namespace regard::gpu {

// A kernel that owns queries, or keys, may also want the mask as bits.
struct MaskBitsWanted {
  bool by_query = false;
  bool by_key = false;
};

VisibilitySummary summarise_visibility(const Context& context, MaskBitsWanted wanted = {});

}  // namespace regard::gpu
