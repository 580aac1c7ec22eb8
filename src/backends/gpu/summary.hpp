// Summarises a mask, and segment ids that need not be runs, by blocks of 64 tokens. One load then tells a
// kernel whether a tile is hidden, partly visible or wholly visible. It also prepares the lists of a
// block-sparse mask.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/visibility.hpp"

namespace regard::gpu {

// A kernel that owns queries, or keys, may also want the mask as bits.
struct MaskBitsWanted {
  bool by_query = false;
  bool by_key = false;
  bool lists_by_key = false;  // the transposed lists of a block-sparse mask, which `by_key` implies
};

VisibilitySummary summarise_visibility(const Context& context, MaskBitsWanted wanted = {});

}  // namespace regard::gpu
