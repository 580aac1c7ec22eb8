// What the host can tell from a call's sizes: how much work there is, and how evenly it spreads.
#pragma once

#include "backends/hopper/tiling.hpp"
#include "semantics/problem.hpp"

namespace regard::hopper {

// Whether any query may fail to see any key. If none can, all items take the same time.
inline bool may_hide_pairs(const Problem& problem) {
  return problem.band.bounded() || problem.queries.ragged() || problem.keys.ragged() ||
         problem.mask.given() || problem.blocks.given() || problem.segmented();
}

// The mean length of packed sequences, and otherwise the longest possible.
inline int64_t typical_length(const Side& side, int32_t batch) {
  return side.packed() ? side.capacity / greater(batch, 1) : side.max_length;
}

// An upper bound on the tiles of `rows` tokens that one head has, over all of a side's sequences.
inline int64_t most_tiles(const Side& side, int32_t batch, int32_t rows) {
  const int64_t all_long = int64_t{batch} * ceil_div(side.max_length, rows);
  return side.packed() ? lesser(all_long, side.capacity / rows + int64_t{batch}) : all_long;
}

// GQA packing: how many query heads of a group share one tile in forward. They then read their keys once, and
// the tile spans fewer tokens.
int32_t packed_heads(const Problem& problem, const View& out, const Tiling& tiling);

// An estimate of how many keys a typical query sees.
int64_t keys_seen(const Problem& problem);

// Estimates forward's time as the number of scores, padding included, that the busiest multiprocessor
// computes. The sequences' lengths must be known on the host.
double forward_time(const Problem& problem, const View& out, const Tiling& tiling, int32_t multiprocessors);

// A block normally takes a tile of keys through all the query heads of its group. Where that would leave
// multiprocessors idle, the group is divided into this many parts, whose dk and dv are summed afterwards.
int32_t parts_of_group(const Problem& problem, const Tiling& tiling, int32_t multiprocessors);

}  // namespace regard::hopper
