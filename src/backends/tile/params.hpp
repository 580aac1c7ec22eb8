// What the host hands to the kernels.
#pragma once

#include "backends/gpu/delta_kernel.hpp"
#include "backends/gpu/scatter.hpp"
#include "backends/gpu/tile_order.hpp"
#include "backends/gpu/visibility.hpp"

namespace regard::tile {

struct Tensor {
  View view;
  int32_t columns = 0;
  bool chunked = false;
};

// Of one side: the tensor as wide as q and k, and the one as wide as v and out.
struct TensorPair {
  Tensor qk, vo;
};

// The size and order of the grid. Here a *tile* is one strip of the own side.
struct Schedule {
  int64_t all_heads = 0;  // of every batch entry, or of all packed sequences together
  int64_t tiles = 0;      // for each of those heads. Each packed sequence adds one, for its partial tile
  int32_t heads = 0;      // of a batch entry
  int32_t slices = 1;
  bool last_first = false;
  gpu::TileOrder<int64_t> order;
};

// How dbias is divided, over (batch, head, query tile, key tile). A block owns one tile of `owned`, and sums
// over `repeats`, the axes along which the bias is broadcast. Each axis has size 1 in at least one of the
// two.
struct BiasSchedule {
  Shape owned, repeats;
  Shape sums;         // of one part, in elements
  int32_t parts = 1;  // blocks that share a tile's repeats
};

// Float32 sums for dq, by head and tile as a `Schedule` numbers them.
struct DqSums {
  static constexpr int rows = 64;  // of a tile
  float* data = nullptr;
  int64_t tiles = 0;
  int32_t columns = 0;
};

struct Params {
  Problem problem;
  TensorPair own, other, results;
  View lse, stats, max_scores;  // with tangents, `lse` takes its tangent
  View query_terms;
  View biases[2];  // those given of the bias and the relative bias, each over (batch, head, query, key)
  int32_t bias_count = 0;
  // For kernels with tangents. A tangent that is not given has no columns.
  Tensor own_operands[4], other_operands[4];  // by `Operand`
  View tbias, tsinks, tangent_terms;
  gpu::VisibilitySummary visibility;
  Schedule schedule;
  BiasSchedule bias;
  DqSums dq_sums;
  gpu::TermGradients terms;
};

}  // namespace regard::tile
