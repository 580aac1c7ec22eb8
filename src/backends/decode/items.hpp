// A block's work: the items of one partition, under one head tile.
#pragma once

#include "backends/decode/partition_search.hpp"
#include "backends/decode/roles.hpp"

namespace regard::decode {

// With free splits, each partition that continues a sweep also helps to join it.
template <class Arch>
REGARD_DEVICE void ask_to_join(const Params& params, const WorkItem& item, int32_t partition) {
  Join join{
      item.first_buffer,  1, item.parts, item.batch, item.sequence.queries.first_row + item.queries.begin,
      item.queries.size()};
  if (!params.schedule.splits_freely()) {
    if (item.part == 0) Arch::store(params.parts.joins + item.batch, join);
  } else if (item.part > 0) {
    join.workers = item.parts - 1;
    join.worker = item.part - 1;
    Arch::store(params.parts.joins + partition, join);
  }
}

// Calls attend(item, roles) for each item that has rows here.
template <class Arch, Tiling tiling, class Attend>
REGARD_DEVICE void for_each_item(const Params& params, int64_t block, Attend attend) {
  const int32_t partition = static_cast<int32_t>(block) / params.head_tiles;
  const int32_t head_tile = static_cast<int32_t>(block) % params.head_tiles;
  const bool writes_joins = params.parts.joins != nullptr && head_tile == 0 && Arch::thread() == 0;
  if (writes_joins && partition == 0) Arch::store(params.parts.checks_passed, uint64_t{0});
  if (writes_joins && params.schedule.splits_freely()) Arch::store(params.parts.joins + partition, Join{});

  Walk walk = PartitionSearch<Arch>::start_walk(params, partition);
  for (WorkItem item; walk.next(params, item);) {
    if (writes_joins) ask_to_join<Arch>(params, item, partition);
    const WaveRoles<tiling> roles(params, item, head_tile);
    if (roles.rows > 0) attend(item, roles);
  }
}

}  // namespace regard::decode
