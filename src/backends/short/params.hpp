// What the host tells the kernels.
//
// A *tile* is 16 tokens of one head. A block works on one key-value head, and the query tiles of that head's
// group are numbered one query head after another. The block takes a range of those tiles, in each of one or
// more sequences. A *step* is the few tiles that it works on at once.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/divisor.hpp"
#include "semantics/scores.hpp"

namespace regard::short_keys {

using arch::side;

// Head dims are padded to a multiple of this, up to the largest.
inline constexpr int dim_unit = 32;
inline constexpr int largest_dim = 128;

// How many of a kernel's waves a multiprocessor has registers for. No block is larger.
REGARD_INLINE constexpr int resident_waves(bool backward, int dim) {
  if (backward) return dim <= 64 ? 16 : dim <= 96 ? 12 : 8;
  return dim <= 32 ? 20 : dim <= 96 ? 16 : 12;
}

// In shared memory, tensors that are fetched together lie side by side in one tile.
REGARD_INLINE constexpr uint32_t tile_bytes(int tensors, int dim) {
  return arch::shared_matrix_bytes(side, tensors * dim);
}
REGARD_INLINE constexpr uint32_t key_tile_bytes(int dim) { return tile_bytes(2, dim); }  // k, v
REGARD_INLINE constexpr uint32_t query_tile_bytes(bool backward, int dim) {
  return tile_bytes(backward ? 3 : 2, dim);  // q and out, and in backward dout
}

// Whether there is a bias or a mask. The kernels merge the two into one *table* of addends; see table.hpp.
REGARD_INLINE bool has_table(const Problem& problem) { return problem.bias.given() || problem.mask.given(); }
REGARD_INLINE bool table_is_shared(const Problem& problem) {
  return problem.bias.batch_stride == 0 && problem.mask.batch_stride == 0;
}
REGARD_INLINE bool table_is_float32(const Problem& problem) { return problem.bias.dtype == DType::float32; }
REGARD_INLINE constexpr uint32_t fragment_bytes(bool float32) { return side * side * (float32 ? 4 : 2); }

// Where things start in a block's shared memory. A second stage holds what the next step needs.
struct SharedPlan {
  arch::SharedAddress queries = 0, keys = 0, table = 0;
  arch::SharedAddress ds = 0, query_terms = 0, dbias = 0;  // only in backward
  uint32_t query_stage_bytes = 0, key_stage_bytes = 0;
  uint32_t bytes = 0;
};

struct Schedule {
  int32_t dim = 0;  // padded
  int32_t waves = 0;
  int32_t key_tiles = 0;
  gpu::Divisor head_tiles;  // of queries
  int32_t query_tiles = 0;  // of a whole group of heads
  int32_t step_tiles = 0;   // at most one for each wave
  // A block takes `part_tiles` query tiles of every `batch_parts`th sequence.
  int32_t part_tiles = 0;
  gpu::Divisor kv_heads, tile_parts;
  int32_t batch_parts = 0;
  SharedPlan shared;

  int64_t blocks() const { return int64_t{kv_heads.value()} * tile_parts.value() * batch_parts; }
};

// Partial float32 sums of a gradient, one from each block that shares it, padded to whole tiles.
// join_kernel.hpp adds them up.
struct Parts {
  View first;
  int64_t stride = 0;
  int32_t count = 0;

  REGARD_INLINE bool given() const { return count > 0; }
  REGARD_INLINE float* at(int32_t part, int32_t batch, int32_t head, int32_t row) const {
    return first.at<float>(part * stride + first.offset(batch, head, row));
  }
};

struct Params {
  Problem problem;
  Outputs outputs;
  Gradients gradients;
  Schedule schedule;
  // Whether a dot product is scaled, and so rounded, before the table is added to it.
  bool scales_first = false;
  Parts dk, dv, dbias;
};

}  // namespace regard::short_keys
