// Iterates over a block's work items: those of one partition, for one head tile. On the way, one thread of
// each partition writes the `Join`s that tell the merge what was split.
#pragma once

#include "backends/decode/partition_search.hpp"
#include "backends/decode/roles.hpp"

namespace regard::decode {

template <class Arch, Tiling tiling>
class Items {
 public:
  using Roles = WaveRoles<tiling>;

  REGARD_DEVICE Items(const Params& params, int64_t block)
      : params_(params),
        partition_(static_cast<int32_t>(block) / params.head_tiles),
        head_tile_(static_cast<int32_t>(block) % params.head_tiles) {}

  // Waits for earlier kernels, and finds the partition. The whole block calls this together; `next` needs no
  // barrier.
  REGARD_DEVICE void start() {
    // A merge that follows must not start early: its many waiting blocks would slow this kernel by more than
    // the overlap gains.
    Arch::wait_for_earlier_kernels(/*lets_next_start=*/params_.parts.joins == nullptr);
    if (writes_joins() && partition_ == 0 && params_.parts.checks_passed != nullptr)
      Arch::store(params_.parts.checks_passed, uint64_t{0});
    if (writes_joins() && params_.schedule.splits_freely())
      Arch::store(params_.parts.joins + partition_, Join{});
    walk_ = PartitionSearch<Arch, tiling.item_waves()>::start_walk(params_, partition_);
  }

  // Skips the items that have no rows in this block's head tile.
  REGARD_DEVICE bool next(WorkItem& item) {
    while (walk_.next(params_, item)) {
      if (writes_joins()) ask_to_join(item);
      if (roles(item).rows > 0) return true;
    }
    return false;
  }

  REGARD_DEVICE Roles roles(const WorkItem& item) const { return {params_, item, head_tile_}; }

 private:
  REGARD_DEVICE bool writes_joins() const {
    return params_.parts.joins != nullptr && head_tile_ == 0 && Arch::thread() == 0;
  }

  // With fixed splits, a sweep's first part writes the sequence's `Join`. With free splits, each later part
  // writes its partition's `Join`, and those share the work of merging the sweep.
  REGARD_DEVICE void ask_to_join(const WorkItem& item) const {
    Join join{
        item.first_buffer,  1, item.parts, item.batch, item.sequence.queries.first_row + item.queries.begin,
        item.queries.size()};
    if (!params_.schedule.splits_freely()) {
      if (item.part == 0) Arch::store(params_.parts.joins + item.batch, join);
    } else if (item.part > 0) {
      join.workers = item.parts - 1;
      join.worker = item.part - 1;
      Arch::store(params_.parts.joins + partition_, join);
    }
  }

  const Params& params_;
  int32_t partition_;
  int32_t head_tile_;
  Walk walk_;
};

}  // namespace regard::decode
