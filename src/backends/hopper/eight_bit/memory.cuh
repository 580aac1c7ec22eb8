// The shared memory of a block of the 8-bit kernel.
#pragma once

#include "backends/hopper/eight_bit/kernels.hpp"
#include "backends/hopper/eight_bit/sums.cuh"
#include "backends/hopper/step_queue.cuh"

namespace regard::hopper::eight_bit {

template <int Rows, int Columns>
using ByteTile = SharedTile<Rows, Columns / 2>;

// What int8 scores need to know of each query. It is in shared memory, since no registers are free.
struct RoundedQuery {
  float unit;   // the row's quantisation step, times the softmax scale
  float shift;  // scale * dot(q, mean of k): what centring k took from each score, which lse gets back
};

template <Kernel K>
struct Memory : StepQueue<K.tiling.groups> {
  static constexpr Tiling tiling = K.tiling;

  ByteTile<group_rows, tiling.dim> queries[tiling.groups];
  Stages<ByteTile<tile_keys, tiling.dim>, tiling.qk_stages> keys;
  Stages<ByteTile<tiling.dim_v, tile_keys>, tiling.vo_stages> values;
  typename LongSums<tiling.dim_v>::Store sums[tiling.groups];
  BiasOperand bias;
  Stages<TileUnit, tiling.qk_stages> key_units;
  RoundedQuery rounded[tiling.rows()];

  Ring<tiling.qk_stages> qk_ring;  // also guards `key_units`
  Ring<tiling.vo_stages> vo_ring;

  REGARD_SM90 void init() {
    qk_ring.init(1, K.tiling.groups * group_warps);
    vo_ring.init(1, K.tiling.groups * group_warps);
    this->init_steps(3);
    if constexpr (K.rounds()) bias.init();
    fence_async_proxy();
  }
};

}  // namespace regard::hopper::eight_bit
