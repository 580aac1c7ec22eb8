// From an item's id to its tile.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

struct Item {
  int32_t batch, head_set, tile;
};

template <Tiling T>
class ItemOrder {
 public:
  REGARD_SM90 explicit ItemOrder(const Params& params)
      : problem_(params.problem), schedule_(params.schedule) {}

  // False once the ids are past the last item. They must come in rising order.
  REGARD_SM90 bool find(int32_t item_id, Item& item) {
    return schedule_.ranking != nullptr ? find_ranked(item_id, item) : find_dense(item_id, item);
  }

 private:
  // Under a causal mask, late queries and early keys have the most to do.
  REGARD_SM90 static int32_t longest_first(int32_t rank, int32_t tiles) {
    return T.owns_queries() ? tiles - 1 - rank : rank;
  }

  REGARD_SM90 bool find_dense(int32_t item_id, Item& item) const {
    if (item_id >= schedule_.items) return false;
    const auto place = schedule_.order.find(item_id);
    const int32_t slow = place.head / schedule_.fastest;
    const int32_t fast = place.head % schedule_.fastest;
    item = {schedule_.batch_fastest ? fast : slow, schedule_.batch_fastest ? slow : fast,
            longest_first(place.rank, schedule_.tiles)};
    return true;
  }

  REGARD_SM90 bool find_ranked(int32_t item_id, Item& item) {
    for (int passed = warp_size; passed == warp_size; rank_ += passed) {
      const uint32_t next = rank_ + 1 + lane();
      const bool over =
          next <= problem_.batch && schedule_.ranking[next].tiles_before * schedule_.head_sets <= item_id;
      passed = __popc(__ballot_sync(all_lanes, over));
    }
    if (rank_ == problem_.batch) return false;
    const RankedSequence sequence = schedule_.ranking[rank_];
    const int32_t tiles = schedule_.ranking[rank_ + 1].tiles_before - sequence.tiles_before;
    // The other side is about as long, and its true length would be one more trip to memory.
    const int32_t streamed =
        other_side<T>(problem_).ragged() ? tiles * T.rows() : other_side<T>(problem_).max_length;
    const auto place = schedule_.limits.order<int32_t>(schedule_.head_sets, tiles, streamed)
                           .find(item_id - sequence.tiles_before * schedule_.head_sets);
    item = {sequence.batch, place.head, longest_first(place.rank, tiles)};
    return true;
  }

  const Problem& problem_;
  const Schedule& schedule_;
  uint32_t rank_ = 0;
};

}  // namespace regard::hopper
