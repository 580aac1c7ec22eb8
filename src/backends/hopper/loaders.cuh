// The two warps that stream the other side into shared memory. Each follows the steps at its own pace.
#pragma once

#include "backends/hopper/padding.cuh"
#include "backends/hopper/pages.cuh"

namespace regard::hopper {

template <Tiling T>
class Loaders {
 public:
  REGARD_SM90 Loaders(const Params& params, Shared<T>& shared) : params_(params), shared_(shared) {}

  // The warp's main loop. It loads the other side's qk tensor, or its vo tensor and the bias, or all of them.
  template <bool Qk, bool Vo>
  REGARD_SM90 void run() {
    shared_.follow_steps([&](uint32_t n, StepFlags flags) {
      if constexpr (Qk && T.takes_blocks()) prefetch_block_mask(shared_.steps[n]);
      // Forward need not scrub k: masking replaces a hidden score, whether or not it is NaN.
      const bool padded = (Vo || T.job != Job::forward) && has_padding(n, flags);
      // With a single buffer the bias goes last. Waiting for that buffer would otherwise delay the tiles,
      // which the consumers need before the bias.
      if constexpr (Vo && T.bias_buffers() > 1) load_bias(n);
      if constexpr (Qk)
        stream<true>(n, params_.other_qk, shared_.other_qk[n], shared_.qk_ring, shared_.qk_scrub, padded);
      if constexpr (Vo)
        stream<false>(n, params_.other_vo, shared_.other_vo[n], shared_.vo_ring, shared_.vo_scrub, padded);
      if constexpr (Vo && T.bias_buffers() == 1) load_bias(n);
    });
  }

 private:
  using Scrubber = PaddingScrubber<T.owns_queries() ? Role::key : Role::query>;

  // Consumers read a partial block's bits from global memory at the last moment, so they must be in L1.
  REGARD_SM90 void prefetch_block_mask(const Step& step) const {
    if (step.block_mask < 0) return;
    const auto& words = block_lists<T>(params_).masks[step.block_mask].words;
    prefetch(&words[0][0] + lane() * (sizeof(words) / sizeof(uint32_t) / warp_size));
  }

  REGARD_SM90 bool has_padding(uint32_t n, StepFlags flags) const {
    const Step& step = shared_.steps[n];
    return params_.problem.segmented() && !flags.any_group_sees_all() &&
           Scrubber(params_, step.batch, step.other).finds_padding();
  }

  // Waits for step n's buffer to be free, and starts to copy the tile into it.
  template <bool Qk, class Tile, int Stages>
  REGARD_SM90 void stream(uint32_t n, const TensorMap& map, Tile& tile, Ring<Stages>& ring,
                          ScrubBarrier& scrub, bool padded) {
    const Step& step = shared_.steps[n];
    Mbarrier& landed = padded ? scrub.landed : ring.full(n);
    if (T.job == Job::forward && params_.problem.paging.given()) {
      const Problem& problem = params_.problem;
      const PagedTile<Tile> paged(params_, step);
      const auto acquire = [&] { ring.acquire(n); };
      if (params_.gathers_pages) {
        paged.gather(Qk ? problem.k : problem.v, Qk ? problem.dim : problem.dim_v, tile, landed, acquire);
      } else {
        paged.load(map, tile, landed, acquire);
      }
    } else {
      const Box box(map, step.batch, T.owns_queries() ? step.kv_head : step.head, step.other.row,
                    step.other.count);
      ring.acquire(n);
      if (elected()) {
        landed.arrive_expecting(Tile::bytes);
        box.load(tile, landed);
      }
    }
    __syncwarp();
    if (padded) [[unlikely]] {
      Scrubber(params_, step.batch, step.other).hand_over(scrub, ring.full(n), tile);
    }
  }

  REGARD_SM90 void load_bias(uint32_t n) {
    if (ExtrasOf<T>{params_.extras.bits}.has(Extras::bias_lines)) {
      shared_.bias_ring.acquire(n);
      shared_.bias_lines(n).start_loading(params_.problem, shared_.steps[n], params_.extras);
      shared_.bias_ring.full(n).arrive_after_copies();
    }
    if constexpr (T.bias_stages > 0) load_bias_tiles(n);
  }

  REGARD_SM90 void load_bias_tiles(uint32_t n) {
    const Step& step = shared_.steps[n];
    const TokenTile& queries = T.owns_queries() ? step.own : step.other;
    const TokenTile& keys = T.owns_queries() ? step.other : step.own;
    const auto load = [&](auto& tile, uint32_t use, int skipped_queries, int column) {
      shared_.bias_ring.acquire(use);
      if (elected()) {
        Mbarrier& landed = shared_.bias_ring.full(use);
        const int count = clamped(queries.count - skipped_queries, 0, tile.rows);
        landed.arrive_expecting(tile.bytes);
        Box(params_.bias, step.batch, step.head, queries.begin + skipped_queries, count)
            .load(tile, landed, 0, column);
      }
      __syncwarp();
    };
    if (params_.extras.has(Extras::mapped_bias)) load(shared_.bias[n], n, 0, keys.begin);
    if (!params_.extras.has(Extras::mapped_float_bias)) return;
#pragma unroll 1
    for (uint32_t use = 2 * n; use != 2 * n + 2; ++use) {
      const int skipped = use % 2 * T.columns / 2;
      load(shared_.float_bias(use), use, T.owns_queries() ? 0 : skipped,
           2 * (keys.begin + (T.owns_queries() ? skipped : 0)));
    }
  }

  const Params& params_;
  Shared<T>& shared_;
};

}  // namespace regard::hopper
