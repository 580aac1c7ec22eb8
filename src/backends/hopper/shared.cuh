// A block's shared memory.
#pragma once

#include "arch/cuda/sm90/shared_tile.cuh"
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
struct Buffers {
  static constexpr int consumer_warps = T.groups * group_warps;
  static constexpr int own_tiles = T.own_stages * T.groups;
  using Terms = std::conditional_t<T.has(folded), FoldedTerms<T.columns>, ColumnTerms<T.columns>>;
  // Queries run down a bias tile, whichever side owns them.
  using BiasTile =
      std::conditional_t<T.owns_queries(), SharedTile<T.rows(), T.columns>, SharedTile<T.columns, T.rows()>>;

  // Half of the other tokens, with two columns to a float.
  using FloatBiasTile =
      std::conditional_t<T.owns_queries(), BiasTile, SharedTile<T.columns / 2, 2 * T.rows()>>;

  Stages<SharedTile<group_rows, T.dim>, own_tiles> own_qk;
  [[no_unique_address]] Stages<SharedTile<group_rows, T.dim_v>, T.makes_ds() ? own_tiles : 0> own_vo;
  Stages<SharedTile<T.columns, T.dim>, T.qk_stages> other_qk;
  Stages<SharedTile<T.columns, T.dim_v>, T.vo_stages> other_vo;
  [[no_unique_address]] Stages<BiasTile, T.bias_stages> bias;
  [[no_unique_address]] Stages<SharedTile<T.rows(), T.columns>, T.fused() ? 2 : 0> ds;
  [[no_unique_address]] Stages<DqPiece<T>, T.fused() ? consumer_warps : 0> dq;
  [[no_unique_address]] Stages<Terms, T.owns_queries() ? 0 : T.qk_stages> terms;
  // compute-sanitizer believes that a product reads twice the folded terms' size, and would report that as
  // out of bounds. With up to 64 columns, the members below are margin enough.
  [[no_unique_address]] Stages<uint4, T.has(folded) && (T.columns > 64) ? T.columns : 0> margin;
  Stages<uint32_t, T.qk_stages>
      huge;  // whether a tile's terms have a huge maximum, or one that cannot be folded

  REGARD_SM90 FloatBiasTile& float_bias(uint32_t use) { return reinterpret_cast<FloatBiasTile&>(bias[use]); }

  // Own tiles are counted by warpgroup: item i's tile for group g is use i * groups + g.
  Ring<own_tiles> own_ring;
  Ring<T.qk_stages> qk_ring;  // guards the terms too
  Ring<T.vo_stages> vo_ring;
  Ring<greater(T.bias_stages, 1)> bias_ring;
  Ring<T.groups> dq_ring;  // counted as the own ring is, but by steps
  Mbarrier ds_written;
  ScrubBarrier own_scrub, qk_scrub, vo_scrub;
  PhiloxKey dropout_key;

  REGARD_SM90 void init_rings() {
    own_ring.init(1, T.fused() ? consumer_warps : group_warps);  // for dq, all read all of k

    qk_ring.init(T.owns_queries() ? 1 : 2, consumer_warps);
    vo_ring.init(1, consumer_warps);
    bias_ring.init(1, consumer_warps);
    dq_ring.init(group_warps, 1);
    ds_written.init(consumer_warps);
    own_scrub.init();
    qk_scrub.init();
    vo_scrub.init();
  }
};

// The tiles come first, for their alignment.
template <Tiling T>
struct Shared : Buffers<T>, StepQueue<T.groups> {
  REGARD_SM90 void init() {
    this->init_rings();
    this->init_steps(3);
    fence_async_proxy();
  }
};

}  // namespace regard::hopper
