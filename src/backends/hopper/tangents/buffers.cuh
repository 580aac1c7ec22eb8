// A block's shared memory, and the three warps that fill it. Each tensor's tile lies before its tangent's.
#pragma once

#include "backends/gpu/delta_kernel.hpp"
#include "backends/hopper/step_queue.cuh"
#include "backends/hopper/tangents/params.hpp"

namespace regard::hopper::tangents {

inline constexpr int primal = 0;
inline constexpr int tangent = 1;

template <Kernel K>
struct Shared : StepQueue<K.groups> {
  template <int Rows, int Count>
  using Tiles = Stages<SharedTile<Rows, K.dim>, Count>;
  static constexpr int consumer_warps = K.groups * group_warps;

  Ring<K.groups> own_ring;  // item i's tiles for group g are use i * groups + g
  Ring<K.stages> qk_ring;   // also guards `terms`
  Ring<K.stages> vo_ring;

  // Each warpgroup's qk tiles, and then its vo tiles.
  Tiles<group_rows, 2 + K.own_vo_tensors()> own[K.groups];
  Stages<Tiles<K.columns, 2>, K.stages> other_qk;
  Stages<Tiles<K.columns, K.other_vo_tensors()>, K.stages> other_vo;
  // Where keys are owned: each streamed query's terms, and their tangents.
  [[no_unique_address]] Stages<gpu::QueryTerms[2][K.columns], K.owns_queries() ? 0 : K.stages> terms;

  REGARD_SM90 void init() {
    own_ring.init(1, group_warps);
    qk_ring.init(K.owns_queries() ? 1 : 2, consumer_warps);
    vo_ring.init(1, consumer_warps);
    this->init_steps(3);
    fence_async_proxy();
  }
};

template <Kernel K>
class Loaders {
 public:
  REGARD_SM90 Loaders(const TangentParams& params, Shared<K>& shared) : params_(params), shared_(shared) {}

  REGARD_SM90 void stream_qk() {
    shared_.follow_steps([&](uint32_t n, StepFlags) {
      stream<2>(n, params_.base.other_qk, params_.other_qk, shared_.other_qk[n], shared_.qk_ring);
      if constexpr (!K.owns_queries()) load_terms(n);
    });
  }

  REGARD_SM90 void stream_vo() {
    shared_.follow_steps([&](uint32_t n, StepFlags) {
      stream<K.other_vo_tensors()>(n, params_.base.other_vo, params_.other_vo, shared_.other_vo[n],
                                   shared_.vo_ring);
    });
  }

  REGARD_SM90 void load_own() {
    uint32_t use = 0;
    shared_.follow_steps([&](uint32_t n, StepFlags flags) {
      const Step& step = shared_.steps[n];
#pragma unroll 1
      for (int group = 0; flags.first() && group < K.groups; ++group, ++use) {
        shared_.own_ring.acquire(use);
        if (elected()) {
          Mbarrier& landed = shared_.own_ring.full(use);
          const Place place{step.batch, K.owns_queries() ? step.head : step.kv_head,
                            step.own.of_group(group)};
          auto& tiles = shared_.own[group];
          landed.arrive_expecting(sizeof(tiles));
          load<2>(params_.base.own_qk, params_.own_qk, place, tiles.item, landed);
          load<K.own_vo_tensors()>(params_.base.own_vo, params_.own_vo, place, tiles.item + 2, landed);
        }
        __syncwarp();
      }
    });
  }

 private:
  struct Place {
    int32_t batch, head;
    TokenTile tokens;
  };

  template <int Count, class Tile>
  REGARD_SM90 static void load(const TensorMap& map, const TangentMap& moved, Place place, Tile* tiles,
                               Mbarrier& landed) {
    const auto [batch, head, tokens] = place;
    if constexpr (Count > primal) Box(map, batch, head, tokens.row, tokens.count).load(tiles[primal], landed);
    if constexpr (Count > tangent)
      Box(moved.map, batch, head, tokens.row, moved.given ? tokens.count : 0).load(tiles[tangent], landed);
  }

  template <int Count, class Tiles>
  REGARD_SM90 void stream(uint32_t n, const TensorMap& map, const TangentMap& moved, Tiles& tiles,
                          Ring<K.stages>& ring) {
    const Step& step = shared_.steps[n];
    ring.acquire(n);
    if (elected()) {
      ring.full(n).arrive_expecting(sizeof(tiles));
      load<Count>(map, moved, {step.batch, K.owns_queries() ? step.kv_head : step.head, step.other},
                  tiles.item, ring.full(n));
    }
    __syncwarp();
  }

  REGARD_SM90 void load_terms(uint32_t n) {
    const Step& step = shared_.steps[n];
    unrolled<2>([&](int which) {
      const View& terms = which == primal ? params_.terms : params_.tangent_terms;
      unrolled<K.columns / warp_size>([&](int round) {
        const int column = round * warp_size + lane();
        const bool real = column < step.other.count;
        copy_chunk(shared_address(&shared_.terms[n][which][column]),
                   terms.at<float>(real ? terms.offset(step.batch, step.head, step.other.row + column) : 0),
                   real);
      });
    });
    shared_.qk_ring.full(n).arrive_after_copies();
  }

  const TangentParams& params_;
  Shared<K>& shared_;
};

}  // namespace regard::hopper::tangents
