// The two warps that stream the other side into shared memory. Each follows the steps at its own pace.
#pragma once

#include "backends/hopper/shared.cuh"

namespace regard::hopper {

template <Tiling T>
class Loaders {
 public:
  REGARD_SM90 Loaders(const Params& params, Shared<T>& shared) : params_(params), shared_(shared) {}

  // A warp may load the other side's first tensor, or its second, or both.
  template <bool Firsts, bool Seconds>
  REGARD_SM90 void run() {
    shared_.follow_steps([&](uint32_t n, StepFlags) {
      // With one buffer, a bias would hold up the tiles that must be multiplied before it is read.
      if constexpr (Seconds && T.bias_stages > 1) load_bias(n);
      if constexpr (Firsts) stream(n, params_.other_first, shared_.first[n], shared_.first_ring);
      if constexpr (Seconds) stream(n, params_.other_second, shared_.second[n], shared_.second_ring);
      if constexpr (Seconds && T.bias_stages == 1) load_bias(n);
    });
  }

 private:
  template <class Tile, int Stages>
  REGARD_SM90 void stream(uint32_t n, const TensorMap& map, Tile& tile, Ring<Stages>& ring) {
    const Step& step = shared_.steps[n];
    if (T.job == Job::forward && params_.problem.paging.given()) return stream_pages(n, map, tile, ring);
    const Box box(map, step.batch, T.owns_queries() ? step.kv_head : step.head, step.other.row,
                  step.other.count);
    ring.acquire(n);
    if (elected()) {
      ring.full(n).arrive_expecting(Tile::bytes);
      box.load(tile, ring.full(n));
    }
    __syncwarp();
  }

  // A tile comes in pieces that each lie within one page. The lanes share them out.
  template <class Tile, int Stages>
  REGARD_SM90 void stream_pages(uint32_t n, const TensorMap& map, Tile& tile, Ring<Stages>& ring) {
    const Step& step = shared_.steps[n];
    const int piece = map.box_rows;
    ring.acquire(n);
    if (elected()) ring.full(n).arrive_expecting(Tile::bytes);
    __syncwarp();
    for (int row = lane() * piece; row < T.columns; row += warp_size * piece) {
      const int count = clamped(step.other.count - row, 0, piece);
      const Slot slot =
          count > 0 ? slot_of(params_.problem.paging, step.batch, {}, step.other.begin + row) : Slot{};
      Box(map, slot.batch, step.kv_head, slot.row, count).load(tile, ring.full(n), row);
    }
  }

  REGARD_SM90 void load_bias(uint32_t n) {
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
