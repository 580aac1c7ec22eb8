// A block's shared memory.
#pragma once

#include "arch/cuda/sm90/shared_tile.cuh"
#include "backends/hopper/bias_lines.cuh"
#include "backends/hopper/step_queue.cuh"

namespace regard::hopper {

// What backward needs of a tile of streamed queries. See weights.cuh.
template <int Count>
struct alignas(16) ColumnTerms {
  float offset[Count];
  float delta[Count];

  // A lane's four columns of each slice lie together.
  REGARD_SM90 static int place(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }
};

// The same as a matrix of bfloat16, with a row for each query: the negated offset in three parts, and
// likewise delta.
template <int Count>
struct alignas(16) FoldedTerms {
  uint4 row[Count];
};

// A warp's piece of a dq tile, in the order of its registers.
template <Tiling T>
struct DqPiece {
  static constexpr int columns = T.dq_piece_columns();
  float4 value[columns / 8][warp_size];
};

// See padding.cuh.
struct ScrubBarrier {
  Mbarrier landed;
  uint32_t uses;

  REGARD_SM90 void init() {
    landed.init(1);
    uses = 0;
  }
};

template <Tiling T>
struct Shared : StepQueue<T.groups> {
  static constexpr int consumer_warps = T.groups * group_warps;
  static constexpr int own_tiles = T.own_stages * T.groups;
  // Queries run down a bias tile, whichever side owns them.
  using BiasTile =
      std::conditional_t<T.owns_queries(), SharedTile<T.rows(), T.columns>, SharedTile<T.columns, T.rows()>>;

  // Half of the other tokens, with two columns to a float.
  using FloatBiasTile =
      std::conditional_t<T.owns_queries(), BiasTile, SharedTile<T.columns / 2, 2 * T.rows()>>;
  using Terms = std::conditional_t<T.has(folded), FoldedTerms<T.columns>, ColumnTerms<T.columns>>;

  [[no_unique_address]] Stages<Terms, T.owns_queries() ? 0 : T.qk_stages> terms;
  // Where there are bias tiles, these take their place.
  [[no_unique_address]] Stages<BiasLines<T>, T.bias_stages == 0 ? T.bias_buffers() : 0> lines;
  // Whether a tile's terms have a huge maximum, or one that cannot be folded.
  Stages<uint32_t, T.qk_stages> huge;

  // Own tiles are counted by warpgroup: item i's tile for group g is use i * groups + g.
  Ring<own_tiles> own_ring;
  Ring<T.qk_stages> qk_ring;  // guards the terms too
  Ring<T.vo_stages> vo_ring;
  Ring<greater(T.bias_buffers(), 1)> bias_ring;
  Ring<T.groups> dq_ring;  // counted as the own ring is, but by steps
  Mbarrier ds_written;
  ScrubBarrier own_scrub, qk_scrub, vo_scrub;
  PhiloxKey dropout_key;

  Stages<SharedTile<group_rows, T.dim>, own_tiles> own_qk;
  [[no_unique_address]] Stages<SharedTile<group_rows, T.dim_v>, T.makes_ds() ? own_tiles : 0> own_vo;
  Stages<SharedTile<T.columns, T.dim>, T.qk_stages> other_qk;
  Stages<SharedTile<T.columns, T.dim_v>, T.vo_stages> other_vo;
  [[no_unique_address]] Stages<BiasTile, T.bias_stages> bias;
  [[no_unique_address]] Stages<SharedTile<T.rows(), T.columns>, T.fused() ? 2 : 0> ds;
  [[no_unique_address]] Stages<DqPiece<T>, T.fused() ? consumer_warps : 0> dq;

  REGARD_SM90 BiasLines<T>& bias_lines(uint32_t use) {
    if constexpr (T.bias_stages == 0 && T.bias_buffers() > 0) {
      return lines[use];
    } else {
      return reinterpret_cast<BiasLines<T>&>(bias[use]);
    }
  }

  REGARD_SM90 auto& float_bias(uint32_t use) { return reinterpret_cast<FloatBiasTile&>(bias[use]); }

  REGARD_SM90 void init() {
    own_ring.init(1, T.fused() ? consumer_warps : group_warps);  // for dq, all read all of k

    qk_ring.init(T.owns_queries() ? 1 : 2, consumer_warps);
    vo_ring.init(1, consumer_warps);
    bias_ring.init(1, consumer_warps);
    dq_ring.init(group_warps, 1);
    ds_written.init(consumer_warps);
    own_scrub.init();
    qk_scrub.init();
    vo_scrub.init();
    this->init_steps(3);
    fence_async_proxy();
  }
};

}  // namespace regard::hopper
