// The producer warp that loads each item's own tiles, and stores by TMA the results written over them.
#pragma once

#include "backends/hopper/padding.cuh"

namespace regard::hopper {

template <Tiling T>
class OwnTiles {
 public:
  REGARD_SM90 OwnTiles(const Params& params, Shared<T>& shared) : params_(params), shared_(shared) {
    if constexpr (T.job == Job::forward) zero_spare_rows();
  }

  // Handles one step. An item's results are stored during the next item, or by `finish`.
  REGARD_SM90 void follow(const Step& step, StepFlags flags) {
    if (flags.first()) load(step);
    // Where keys are owned this warp also loads each step's terms, so it must not block on the previous
    // item's results. After `qk_stages` steps of the new item, they are sure to be written.
    constexpr int patience = T.owns_queries() ? 0 : T.qk_stages;
    if (steps_since_++ == patience || flags.last()) store_results();
    if (flags.last()) {
      if constexpr (T.stages_results()) {
        if (T.job != Job::forward || step.buffer < 0)
          finished_ = {step.batch, T.owns_queries() ? step.head : step.head_set, step.own};
      }
      steps_since_ = 0;
      uses_ += T.groups;
    }
  }

  REGARD_SM90 void finish() {
    store_results();
    wait_for_bulk_sources();
  }

 private:
  struct FinishedItem {
    int32_t batch = 0, head = 0;
    TokenTile tile{};  // empty once stored
  };

  // How many of a warpgroup's 64 rows TMA fills. Packed heads may leave a few spare.
  REGARD_SM90 int filled_rows() const {
    return T.job == Job::forward ? params_.own_qk.box_rows * params_.own_qk.box_heads : group_rows;
  }

  // Spare rows give no results, but a NaN in one would send its warp down the softmax's slow path every step.
  REGARD_SM90 void zero_spare_rows() {
#pragma unroll 1
    for (int row = filled_rows(); row < group_rows; ++row)
      unrolled<Shared<T>::own_tiles>([&](int tile) { shared_.own_qk[tile].zero_row(row); });
    fence_async_proxy();
    __syncwarp();
  }

  REGARD_SM90 void load(const Step& step) {
    const int32_t head = T.owns_queries() ? step.head : step.kv_head;
    if constexpr (T.stages_results()) wait_for_bulk_sources();
#pragma unroll 1
    for (int group = 0; group < T.groups; ++group) {
      const uint32_t use = uses_ + group;
      const PaddingScrubber<T.owns_queries() ? Role::query : Role::key> scrubber(params_, step.batch,
                                                                                 step.own.of_group(group));
      // Only a kernel that makes ds must scrub. In any other, masking replaces all that a NaN here reaches.
      const bool padded = T.makes_ds() && params_.problem.segmented() && scrubber.finds_padding();
      Mbarrier& landed = padded ? shared_.own_scrub.landed : shared_.own_ring.full(use);
      const auto fetch = [&](const TensorMap& map, auto& tile) {
        own_box<T>(params_, map, step.batch, head, step.own, group).load(tile, landed);
      };
      shared_.own_ring.acquire(use);
      if (elected()) {
        int bytes = sizeof(shared_.own_qk[use]) / group_rows * filled_rows();
        if constexpr (T.makes_ds()) bytes += sizeof(shared_.own_vo[use]);
        landed.arrive_expecting(bytes);
        fetch(params_.own_qk, shared_.own_qk[use]);
        if constexpr (T.makes_ds()) fetch(params_.own_vo, shared_.own_vo[use]);
      }
      __syncwarp();
      if constexpr (T.makes_ds()) {
        if (padded)
          scrubber.hand_over(shared_.own_scrub, shared_.own_ring.full(use), shared_.own_qk[use],
                             shared_.own_vo[use]);
      }
    }
  }

  REGARD_SM90 void store_results() {
#pragma unroll 1
    for (int group = 0; group * group_tokens<T>(params_) < finished_.tile.count; ++group) {
      const uint32_t use = uses_ - T.groups + group;
      const auto send = [&](const TensorMap& map, const auto& tile) {
        if (map.box_rows > 0 && elected())
          own_box<T>(params_, map, finished_.batch, finished_.head, finished_.tile, group).store(tile);
      };
      shared_.own_ring.await_release(use);
      fence_async_proxy();
      send(params_.qk_result, shared_.own_qk[use]);
      if constexpr (T.makes_dv()) send(params_.vo_result, shared_.own_vo[use]);
      __syncwarp();
    }
    finished_.tile.count = 0;
  }

  const Params& params_;
  Shared<T>& shared_;
  uint32_t uses_ = 0;  // uses of the own ring before the current item
  int32_t steps_since_ = 0;
  FinishedItem finished_;
};

}  // namespace regard::hopper
