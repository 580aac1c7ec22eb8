// A block's shared memory: its tiles, and the rings of mbarriers that guard them.
#pragma once

#include "arch/cuda/sm90/shared_tile.cuh"
#include "backends/hopper/bias_lines.cuh"
#include "backends/hopper/step_queue.cuh"

namespace regard::hopper {

// The offset and delta (weights.cuh) of each query in a streamed tile.
template <int Count>
struct alignas(16) ColumnTerms {
  float offset[Count];
  float delta[Count];

  // A column's index in those arrays. A lane's four columns of each slice are adjacent, for one 16-byte read.
  REGARD_SM90 static int place(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }
};

// The same terms for a `folded` kernel, as a bfloat16 operand with a row for each query. A row holds three
// values that sum to the negated offset and a 0, and then the same for delta.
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

// The weights that one warpgroup of a pair passes to the other, in the order of its registers.
template <Tiling T>
struct PassedWeights {
  using Tile = Fragment<T.columns>;
  float4 value[Tile::size / 4][group_threads];

  REGARD_SM90 void write(int thread, const Tile& tile, int slice) {
    unrolled<2>([&](int half) { value[2 * slice + half][thread] = tile.four(2 * slice + half); });
  }

  REGARD_SM90 Tile read(int thread) const {
    Tile tile;
    unrolled<Tile::size / 4>([&](int k) { tile.set_four(k, value[k][thread]); });
    return tile;
  }
};

// The barrier on which a loader itself waits for a tile that it must scrub; see padding.cuh.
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
  static constexpr int consumer_warps = T.consumers() * group_warps;
  static constexpr int own_tiles = T.own_stages * T.groups;
  // A bias tile has a row for each query, whichever side is the own one.
  using BiasTile =
      std::conditional_t<T.owns_queries(), SharedTile<T.rows(), T.columns>, SharedTile<T.columns, T.rows()>>;

  // A float32 bias comes as two of these, each for half of the other tokens. A float takes two columns.
  using FloatBiasTile =
      std::conditional_t<T.owns_queries(), BiasTile, SharedTile<T.columns / 2, 2 * T.rows()>>;
  using Terms = std::conditional_t<T.has(folded), FoldedTerms<T.columns>, ColumnTerms<T.columns>>;

  [[no_unique_address]] Stages<Terms, T.owns_queries() ? 0 : T.qk_stages> terms;
  // Only a kernel with no bias tiles needs these. Any other keeps its lines in the tiles' buffers.
  [[no_unique_address]] Stages<BiasLines<T>, T.bias_stages == 0 ? T.bias_buffers() : 0> lines;
  // Whether a tile of queries must take the slow path: a maximum is huge, or a folded term is not finite.
  Stages<uint32_t, T.qk_stages> huge;

  // Each warpgroup's own tile is a separate use of the ring: item i's for group g is use i * groups + g.
  Ring<own_tiles> own_ring;
  Ring<T.qk_stages> qk_ring;  // also guards `terms` and `huge`
  Ring<T.vo_stages> vo_ring;
  Ring<greater(T.bias_buffers(), 1)> bias_ring;
  Ring<T.groups> dq_ring;  // step n's piece from group g is use n * groups + g
  Ring<1> weight_ring;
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
  [[no_unique_address]] Stages<PassedWeights<T>, T.has(paired) ? 1 : 0> weights;

  REGARD_SM90 BiasLines<T>& bias_lines(uint32_t use) {
    if constexpr (T.bias_stages == 0 && T.bias_buffers() > 0) {
      return lines[use];
    } else {
      return reinterpret_cast<BiasLines<T>&>(bias[use]);
    }
  }

  REGARD_SM90 auto& float_bias(uint32_t use) { return reinterpret_cast<FloatBiasTile&>(bias[use]); }

  REGARD_SM90 void init() {
    // A pair shares its own tiles. In a fused kernel every warpgroup reads all of k's, for its piece of dq.
    own_ring.init(1, T.fused() || T.has(paired) ? consumer_warps : group_warps);

    qk_ring.init(T.owns_queries() ? 1 : 2, consumer_warps);
    vo_ring.init(1, consumer_warps);
    bias_ring.init(1, T.groups * group_warps);  // of a pair, only the first reads a bias
    dq_ring.init(group_warps, 1);
    if constexpr (T.has(paired)) weight_ring.init(group_warps, group_warps);
    ds_written.init(consumer_warps);
    own_scrub.init();
    qk_scrub.init();
    vo_scrub.init();
    this->init_steps(3, T.consumers());
    fence_async_proxy();
  }
};

}  // namespace regard::hopper
