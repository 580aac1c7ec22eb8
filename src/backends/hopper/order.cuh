// Load balancing on the device: how a block claims item ids, and which tile each id stands for.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

struct Item {
  int32_t batch, head_set, tile;
  int32_t part = 0;
  int32_t parts = 1;
  int32_t first_buffer = 0;  // the first of its sequence's split-KV buffers
};

template <Tiling T>
class ItemOrder {
 public:
  REGARD_SM90 explicit ItemOrder(const Params& params)
      : problem_(params.problem), schedule_(params.schedule) {}

  // A block's first item follows from its index, with no atomic.
  REGARD_SM90 int32_t first_id() {
    const auto block = static_cast<int32_t>(blockIdx.x);
    if (!queued() || block < queue().blocks) return block;
    const int32_t skipped = queue().blocks;
    turn_ = 1;
    place_ = queue().first_sequence;
    return queue().first_item + block - skipped;
  }

  // Claims the id of the block's next item. Only lane 0's result is valid.
  REGARD_SM90 int32_t claim_id(int32_t last) const {
    if (queued()) return lane() == 0 ? atomicAdd(&queue().next_item, 1) : 0;
    const auto blocks = static_cast<int32_t>(gridDim.x);
    if (schedule_.counter == nullptr) return last + blocks;
    return lane() == 0 ? blocks + static_cast<int32_t>(atomicAdd(schedule_.counter, 1)) : 0;
  }

  // Finds the item, or returns false if none is left. Past its queue's end, it claims from the other queue.
  REGARD_SM90 bool find(int32_t item_id, Item& item) {
    if (schedule_.list.sequences == nullptr) return find_dense(item_id, item);
    while (queued() && item_id >= queue().end_item) {
      if (turn_ >= changed) return false;
      turn_ ^= changed | 1;
      if (queue().first_item + queue().blocks >= queue().end_item) return false;
      place_ = queue().first_sequence;
      item_id = uniform(claim_id(0));
    }
    return find_listed(item_id, item);
  }

  // The last block to finish resets the queues, so that another layer can reuse the work list.
  REGARD_SM90 void finish() const {
    if (!queued() || lane() != 0 || atomicInc(schedule_.list.finished_blocks, gridDim.x - 1) != gridDim.x - 1)
      return;
    unrolled<2>([&](int n) {
      Queue& each = schedule_.list.queues[n];
      each.next_item = each.first_item + each.blocks;
    });
  }

 private:
  static constexpr uint32_t changed = 2;

  // Only forward uses the two queues. Backward may run a list several times, each with a counter of its own.
  REGARD_SM90 bool queued() const { return T.job == Job::forward && schedule_.list.sequences != nullptr; }
  REGARD_SM90 Queue& queue() const { return schedule_.list.queues[turn_ & 1]; }

  // Under a causal mask, late queries and early keys have the most to do.
  REGARD_SM90 static int32_t longest_first(int32_t rank, int32_t tiles) {
    return T.owns_queries() ? tiles - 1 - rank : rank;
  }

  REGARD_SM90 bool find_dense(int32_t item_id, Item& item) const {
    if (item_id >= schedule_.items) return false;
    const int32_t leading = T.takes_blocks() ? schedule_.leading : 0;
    const auto place = item_id < leading ? gpu::TileOrder<Divisor>::Place{item_id, 0}
                                         : schedule_.order.find(item_id - leading);
    const int32_t led = leading > 0 ? 1 : 0;
    const int32_t slow = place.head / schedule_.fastest;
    const int32_t fast = place.head % schedule_.fastest;
    item = {schedule_.batch_fastest ? fast : slow, schedule_.batch_fastest ? slow : fast,
            item_id < leading ? 0 : led + longest_first(place.rank, schedule_.tiles - led)};
    return true;
  }

  // A queue's ids only rise, so the search for the sequence goes on from `place_`, 32 entries at a time.
  REGARD_SM90 bool find_listed(int32_t item_id, Item& item) {
    const ListedSequence* sequences = schedule_.list.sequences;
    for (int passed = warp_size; passed == warp_size; place_ += passed) {
      const uint32_t next = place_ + 1 + lane();
      passed =
          __popc(__ballot_sync(all_lanes, next <= problem_.batch && sequences[next].items_before <= item_id));
    }
    if (place_ == problem_.batch) return false;
    const ListedSequence sequence = sequences[place_];
    const int32_t parts = T.job == Job::forward ? sequence.parts : 1;
    gpu::TileOrder<int32_t>::Place place{item_id - sequence.items_before, 0};
    if (sequence.tiles > 1)
      place = schedule_.limits.order<int32_t>(schedule_.head_sets * parts, sequence.tiles, sequence.streamed)
                  .find(place.head);
    const int32_t part = parts > 1 ? place.head / schedule_.head_sets : 0;
    item = {sequence.batch,
            place.head - part * schedule_.head_sets,
            longest_first(place.rank, sequence.tiles),
            part,
            parts,
            sequence.first_buffer};
    return true;
  }

  const Problem& problem_;
  const Schedule& schedule_;
  uint32_t place_ = 0;  // the current sequence's index in the list
  uint32_t turn_ = 0;   // bit 0 is the current queue; `changed` is set once the block has switched
};

}  // namespace regard::hopper
