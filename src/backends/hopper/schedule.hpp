// The order in which a persistent kernel's work is handed out. order.cuh reads it on the device.
//
// A work *item* is one own tile of one *head set*, against all of the other side or, with split-KV, one part
// of the keys. A head set is the query heads that one item serves: in forward those packed into a tile, in dq
// a single head, and where keys are owned all or part of a group. Items are numbered in the order in which
// they should start.
#pragma once

#include "backends/gpu/tile_order.hpp"
#include "backends/hopper/work_list.hpp"

namespace regard::hopper {

using gpu::Divisor;

// Head sets run in *sections*, each so small that the tensors it streams stay in L2. Within a section, the
// longest items start first.
struct SectionLimits {
  // How many streamed tokens fit in L2.
  int32_t tokens = 0;
  // How many head sets stream the same tensors, and so should stay in one section.
  int32_t least_head_sets = 1;
  // The last section has at least this many items, so that the kernel ends on short ones.
  int32_t last_items = 0;

  // The order of `tiles` tiles in each of `head_sets`, both at least 1. Each tile meets `streamed` tokens.
  template <class Size>
  REGARD_INLINE gpu::TileOrder<Size> order(int32_t head_sets, int32_t tiles, int32_t streamed) const {
    return {head_sets, tiles, int64_t{greater(tokens / greater(streamed, 1), 1)} * least_head_sets,
            last_items};
  }
};

struct Schedule {
  // Counts the items that blocks have claimed. If it is null, each block strides by the grid's size.
  uint32_t* counter = nullptr;
  int32_t head_sets = 0;  // in one batch entry
  Divisor head_sets_per_kv_head;
  // Where keys are owned, the heads of a set take turns, one in each step. Otherwise this is 1.
  Divisor heads_per_set;
  // In forward the heads of a set share the tile: a warpgroup's rows are each token's heads, token by token.
  Divisor packed_heads;
  // The tokens in one warpgroup's 64 rows.
  int32_t group_tokens = 0;
  // With a work list, the device divides each sequence into sections of its own, by `limits`.
  WorkList list;
  SectionLimits limits;
  // Without one, the host divides the whole batch into sections, in `order`.
  int32_t items = 0;
  int32_t tiles = 0;  // in a head set
  gpu::TileOrder<Divisor> order;
  // The number of items that start ahead of `order`, which are each head set's first tile. Under a
  // block-sparse mask, those often see or are seen by all tokens, and would otherwise end long after the
  // rest.
  int32_t leading = 0;
  // Whether neighbouring items differ in batch entry and not in head, so that a shared bias stays in L2.
  bool batch_fastest = false;
  // The size of whichever of those two axes varies faster.
  Divisor fastest;
  int32_t period = 1;  // in tiles; see Scheduler::skipped_tiles
};

}  // namespace regard::hopper
