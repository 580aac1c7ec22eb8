// The two warps that stream the other side into shared memory. Each follows the steps at its own pace.
#pragma once

#include "backends/hopper/shared.cuh"
#include "backends/hopper/weights.cuh"

namespace regard::hopper {

template <Tiling T>
class Loaders {
 public:
  REGARD_SM90 Loaders(const Params& params, Shared<T>& shared) : params_(params), shared_(shared) {}

  // A warp may load the other side's first tensor, or its second, or both.
  template <bool Firsts, bool Seconds>
  REGARD_SM90 void run() {
    shared_.follow_steps([&](uint32_t n, StepFlags) {
      const auto load_tiles = [&] {
        if constexpr (Firsts) stream(n, params_.other_first, shared_.first[n], shared_.first_ring);
        if constexpr (Seconds) stream(n, params_.other_second, shared_.second[n], shared_.second_ring);
      };
      if constexpr (Seconds && T.bias_stages > 0) {
        if (params_.extras.has(Extras::mapped_bias)) load_bias(n);
      }
      if constexpr (Firsts && !T.owns_queries()) {
        load_with_terms(n, load_tiles);
      } else {
        load_tiles();
      }
    });
  }

 private:
  // The terms are on their way while the buffer is still in use.
  template <class LoadTiles>
  REGARD_SM90 void load_with_terms(uint32_t n, LoadTiles load_tiles) {
    constexpr int each = ceil_div(T.columns, warp_size);
    const Step& step = shared_.steps[n];
    QueryTerms query[each];
    unrolled<each>(
        [&](int k) { query[k] = QueryTerms::load(params_, step, step.other, k * warp_size + lane()); });
    load_tiles();
    __syncwarp();
    bool huge = false;
    unrolled<each>([&](int k) { huge |= is_huge(query[k].stats.max); });
    huge = any_lane(huge);
    auto& terms = shared_.terms[n];
    unrolled<each>([&](int k) {
      const int column = k * warp_size + lane();
      if (column >= T.columns) return;
      terms.offset[terms.place(column)] = query[k].offset(huge);
      terms.delta[terms.place(column)] = query[k].live_delta();
    });
    if (lane() == 0) terms.huge = huge;
    shared_.first_ring.full(n).arrive();
  }

  template <class Tile, int Stages>
  REGARD_SM90 void stream(uint32_t n, const TensorMap& map, Tile& tile, Ring<Stages>& ring) {
    const Step& step = shared_.steps[n];
    if (T.job == Job::forward && params_.problem.paging.given()) return stream_pages(n, map, tile, ring);
    const Box box(map, step.batch, T.owns_queries() ? step.kv_head : step.head, step.other.row,
                  step.other.count);
    ring.acquire(n);
    if (!elected()) return;

    ring.full(n).arrive_expecting(Tile::bytes);
    box.load(tile, ring.full(n));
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
    using Tile = typename Shared<T>::BiasTile;
    const Step& step = shared_.steps[n];
    const TokenTile& queries = T.owns_queries() ? step.own : step.other;
    const TokenTile& keys = T.owns_queries() ? step.other : step.own;
    shared_.bias_ring.acquire(n);
    if (!elected()) return;
    Mbarrier& landed = shared_.bias_ring.full(n);
    landed.arrive_expecting(Tile::bytes);
    Box(params_.bias, step.batch, step.head, queries.begin, queries.count)
        .load(shared_.bias[n], landed, 0, keys.begin);
  }

  const Params& params_;
  Shared<T>& shared_;
};

}  // namespace regard::hopper
