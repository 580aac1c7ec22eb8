// What the host hands to the kernels.
#pragma once

#include "backends/gpu/prepasses.hpp"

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

// The order of blocks. A *unit* is one head of one batch entry, or of all packed sequences together.
struct Schedule {
  int64_t units = 0;
  int64_t tiles = 0;  // of a unit; packed sequences get one to spare each
  int32_t heads = 0;
  int32_t section = 1;  // units that run side by side, as the cache allows
  int32_t slices = 1;
  bool last_first = false;
};

// One byte for each square of a mask, over the mask's own axes.
struct MaskSummary {
  static constexpr int side = 64;
  static constexpr uint8_t some_shown = 1;
  static constexpr uint8_t some_hidden = 2;
  View squares;
};

// dbias, as tiles that blocks own and repeats that each sums: an axis has size 1 in one or the other.
struct BiasSchedule {
  Shape owned, repeats;
  Shape sums;         // of one part, in elements
  int32_t parts = 1;  // blocks that share a tile's repeats
};

// Float32 sums for dq, by unit and tile as a `Schedule` numbers them.
struct DqSums {
  static constexpr int rows = 64;  // of a tile
  float* data = nullptr;
  int64_t tiles = 0;
  int32_t columns = 0;
};

struct Params {
  Problem problem;
  TensorPair own, other, results;
  View lse, stats;
  View query_terms;
  gpu::SegmentTokens tokens;
  MaskSummary mask;
  Schedule schedule;
  BiasSchedule bias;
  DqSums dq_sums;
};

REGARD_INLINE constexpr int64_t count_of(const Shape& shape) {
  return int64_t{shape.batch} * shape.heads * shape.rows * shape.columns;
}

// The coordinates of a shape's nth element.
REGARD_INLINE constexpr Shape coordinates_in(const Shape& shape, int64_t n) {
  const auto next = [&n](int32_t size) {
    const auto index = static_cast<int32_t>(n % size);
    n /= size;
    return index;
  };
  const int32_t column = next(shape.columns);
  const int32_t row = next(shape.rows);
  const int32_t head = next(shape.heads);
  return {static_cast<int32_t>(n), head, row, column};
}

}  // namespace regard::tile
