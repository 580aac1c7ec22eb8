// From a ticket to an item. Within a section, all units' longest tiles come first.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

struct Item {
  int32_t batch, unit, tile;
};

template <Tiling T>
class ItemOrder {
 public:
  REGARD_SM90 explicit ItemOrder(const Params& params)
      : problem_(params.problem), schedule_(params.schedule) {}

  // False once the tickets are past the last item. They must come in rising order.
  REGARD_SM90 bool find(uint32_t ticket, Item& item) {
    return schedule_.ranking != nullptr ? find_ranked(ticket, item) : find_dense(ticket, item);
  }

 private:
  REGARD_SM90 bool find_dense(uint32_t ticket, Item& item) const {
    const uint32_t units = problem_.batch * schedule_.units;
    if (ticket >= units * schedule_.tiles) return false;
    item = in_sections(ticket, units, schedule_.tiles, other_side<T>(problem_).max_length);
    const uint32_t fastest = schedule_.batch_fastest ? problem_.batch : schedule_.units;
    const auto slow = static_cast<int32_t>(item.unit / fastest);
    const auto fast = static_cast<int32_t>(item.unit % fastest);
    item.batch = schedule_.batch_fastest ? fast : slow;
    item.unit = schedule_.batch_fastest ? slow : fast;
    return true;
  }

  REGARD_SM90 bool find_ranked(uint32_t ticket, Item& item) {
    const uint32_t tile = ticket / schedule_.units;
    for (int passed = warp_size; passed == warp_size; rank_ += passed) {
      const uint32_t next = rank_ + 1 + lane();
      const bool over = next <= problem_.batch && schedule_.ranking[next].tiles_before <= tile;
      passed = __popc(__ballot_sync(all_lanes, over));
    }
    if (rank_ == problem_.batch) return false;
    const RankedSequence sequence = schedule_.ranking[rank_];
    item = in_sections(ticket - sequence.tiles_before * schedule_.units, schedule_.units,
                       schedule_.ranking[rank_ + 1].tiles_before - sequence.tiles_before,
                       span_of(other_side<T>(problem_), sequence.batch).length);
    item.batch = sequence.batch;
    return true;
  }

  REGARD_SM90 Item in_sections(uint32_t ticket, uint32_t units, uint32_t tiles, uint32_t streamed) const {
    const uint32_t fitting = greater(schedule_.section_tokens / greater(streamed, 1U), 1U);
    const uint32_t usual = lesser(fitting * schedule_.section_units, units);
    const uint32_t last = clamped(ceil_div<uint32_t>(schedule_.last_section_items, tiles), usual, units);
    const uint32_t unit = ticket / tiles;
    const uint32_t begin = unit >= units - last ? units - last : unit / usual * usual;
    const uint32_t size = unit >= units - last ? last : lesser(usual, units - last - begin);
    const uint32_t place = ticket - begin * tiles;
    // Under a causal mask, late queries and early keys have the most to do.
    const uint32_t tile = T.owns_queries() ? tiles - 1 - place / size : place / size;
    return {0, static_cast<int32_t>(begin + place % size), static_cast<int32_t>(tile)};
  }

  const Problem& problem_;
  const Schedule& schedule_;
  uint32_t rank_ = 0;
};

}  // namespace regard::hopper
