// What the host can tell from a call's sizes: how much work there is, and how evenly it spreads.
#pragma once

#include "backends/hopper/tiling.hpp"
#include "semantics/problem.hpp"

namespace regard::hopper {

// Where it may not, every item is as long as any other.
inline bool may_hide_pairs(const Problem& problem) {
  return problem.band.bounded() || problem.queries.ragged() || problem.keys.ragged() ||
         problem.mask.given() || problem.blocks.given() || problem.segmented();
}

inline int64_t typical_length(const Side& side, int32_t batch) {
  return side.packed() ? side.capacity / greater(batch, 1) : side.max_length;
}

// The most tiles of so many rows that all of a side's sequences can have.
inline int64_t most_tiles(const Side& side, int32_t batch, int32_t rows) {
  const int64_t all_long = int64_t{batch} * ceil_div(side.max_length, rows);
  return side.packed() ? lesser(all_long, side.capacity / rows + int64_t{batch}) : all_long;
}

// How many of a group's heads share a tile, so that they read their keys once and a tile spans few tokens.
int32_t packed_heads(const Problem& problem, const View& out, const Tiling& tiling);

// By a typical query.
int64_t keys_seen(const Problem& problem);

// In scores that the busiest multiprocessor computes, padding included. For sequences of known length.
double forward_time(const Problem& problem, const View& out, const Tiling& tiling, int32_t multiprocessors);

// One block normally takes a key tile through all its group's heads. Where that would leave multiprocessors
// idle, the group is divided into this many parts, whose gradients are summed afterwards.
int32_t parts_of_group(const Problem& problem, const Tiling& tiling, int32_t multiprocessors);

}  // namespace regard::hopper
