// The order in which a kernel's work is handed out.
//
// A work *item* is one own tile of one *head set*: a query head, or where keys are owned, a key-value head
// with all or a part of its group. Items have ids, in the order in which they should start.
#pragma once

#include "backends/gpu/tile_order.hpp"

namespace regard::hopper {

using gpu::Divisor;

// Sequences in the order in which they are worked on, and one more entry that holds the total.
struct RankedSequence {
  int32_t batch;
  int32_t tiles_before;
};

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
  Divisor heads_per_set;
  // Where the own side is ragged, each sequence has its own sections.
  const RankedSequence* ranking = nullptr;
  SectionLimits limits;
  // Otherwise the whole batch has.
  int32_t items = 0;
  int32_t tiles = 0;  // in a head set
  gpu::TileOrder<Divisor> order;
  bool batch_fastest = false;  // so that a bias that the batch shares is reused while in L2
  Divisor fastest;
  int32_t period = 1;  // in tiles; see Scheduler::skipped_tiles
};

}  // namespace regard::hopper
