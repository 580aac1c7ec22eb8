// The order in which a kernel's work is handed out.
//
// A work *item* is one own tile of one *head set*, against all of the other side or one part of the keys. A
// head set is all or a share of a key-value head's group; for dq, it is one head. Items have ids, in the
// order in which they should start.
#pragma once

#include "backends/gpu/tile_order.hpp"
#include "backends/hopper/work_list.hpp"

namespace regard::hopper {

using gpu::Divisor;

// Head sets run in sections, whose streamed tensors stay in L2.
struct SectionLimits {
  int32_t tokens = 0;
  int32_t least_head_sets = 1;
  int32_t last_items = 0;  // the last section is at least this long, to end with its shortest items

  // For at least one head set and tile, with so many tokens streamed past each.
  template <class Size>
  REGARD_INLINE gpu::TileOrder<Size> order(int32_t head_sets, int32_t tiles, int32_t streamed) const {
    return {head_sets, tiles, int64_t{greater(tokens / greater(streamed, 1), 1)} * least_head_sets,
            last_items};
  }
};

struct Schedule {
  uint32_t* counter = nullptr;  // of items claimed. Without it, blocks step by the grid's size.
  int32_t head_sets = 0;        // in a batch entry
  Divisor head_sets_per_kv_head;
  Divisor heads_per_set;  // that take turns, where keys are owned
  // In forward they share the tile instead. A warpgroup's rows are then each token's heads, token by token.
  Divisor packed_heads;
  int32_t group_tokens = 0;
  // With a list, each sequence has its own sections.
  WorkList list;
  SectionLimits limits;
  // Otherwise the whole batch has.
  int32_t items = 0;
  int32_t tiles = 0;  // in a head set
  gpu::TileOrder<Divisor> order;
  // Items that come before that order: each head set's first tile. Under a block-sparse mask they often see,
  // or are seen by, all tokens, and would end far too late.
  int32_t leading = 0;
  bool batch_fastest = false;  // so that a bias that the batch shares is reused while in L2
  Divisor fastest;
  int32_t period = 1;  // in tiles; see Scheduler::skipped_tiles
};

}  // namespace regard::hopper
