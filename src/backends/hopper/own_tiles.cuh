// The warp that loads each item's own tiles, and stores the results that are staged in their place.
#pragma once

#include "backends/hopper/shared.cuh"

namespace regard::hopper {

template <Tiling T>
class OwnTileKeeper {
 public:
  REGARD_SM90 OwnTileKeeper(const Params& params, Shared<T>& shared) : params_(params), shared_(shared) {}

  REGARD_SM90 void run() {
    shared_.follow_steps([&](uint32_t n, StepFlags flags) {
      if (!flags.first()) return;
      const Step& step = shared_.steps[n];
#pragma unroll 1
      for (int group = 0; group < T.groups; ++group) {
        load(step, group);
      }
      if (n > 0) store_all();
      batch_ = step.batch;
      unit_ = step.unit;
      tile_ = step.own;
      uses_ += T.groups;
    });
    if (uses_ > 0) store_all();
  }

 private:
  REGARD_SM90 void load(const Step& step, int group) {
    const uint32_t use = uses_ + group;
    shared_.own_ring.acquire(use);
    const int32_t head = T.owns_queries() ? step.head : step.kv_head;
    Mbarrier& landed = shared_.own_ring.full(use);
    int bytes = sizeof(shared_.own_first[use]);
    if constexpr (T.makes_ds()) bytes += sizeof(shared_.own_second[use]);
    if (elected()) {
      landed.arrive_expecting(bytes);
      own_box(params_.own_first, step.batch, head, step.own, group).load(shared_.own_first[use], landed);
    }
    if constexpr (T.makes_ds()) {
      __syncwarp();
      if constexpr (Shared<T>::reuses_own_second) shared_.own_second_ring.acquire(use);
      if (elected())
        own_box(params_.own_second, step.batch, head, step.own, group).load(shared_.own_second[use], landed);
    }
    __syncwarp();
  }

  REGARD_SM90 void store_all() {
#pragma unroll 1
    for (int group = 0; group < T.groups; ++group) store(group);
  }

  REGARD_SM90 void store(int group) {
    if constexpr (T.stages_results()) {
      const uint32_t use = uses_ - T.groups + group;
      shared_.own_ring.await_release(use);
      fence_async_proxy();
      const auto send = [&](const TensorMap& map, const auto& tile) {
        if (map.box_rows > 0 && group * group_rows < tile_.count && elected())
          own_box(map, batch_, unit_, tile_, group).store(tile);
      };
      send(params_.first_result, shared_.own_first[use]);
      if constexpr (T.makes_dv() && T.own_second_stages() > 1)
        send(params_.second_result, shared_.own_second[use]);
      wait_for_bulk_sources();
      __syncwarp();
    }
  }

  const Params& params_;
  Shared<T>& shared_;
  uint32_t uses_ = 0;  // of the own ring, so far
  // Of the item before.
  int32_t batch_ = 0, unit_ = 0;
  TokenTile tile_{};
};

}  // namespace regard::hopper
