// The parameters of an attention kernel, which the host fills in and passes by value.
#pragma once

#include "arch/cuda/sm90/tensor_map.hpp"
#include "backends/gpu/scatter.hpp"
#include "backends/gpu/visibility.hpp"
#include "backends/hopper/extras.hpp"
#include "backends/hopper/schedule.hpp"
#include "semantics/scores.hpp"

namespace regard::hopper {

using gpu::block_tokens;

// The fewest rows of a paged cache that are worth one TMA copy. Smaller pieces are faster by cp.async, 16
// bytes at a time.
inline constexpr int least_page_piece = 16;

// How a kernel produces dbias. A broadcast bias's gradient is summed in the workspace, in blocks of 16 rows
// by 8 columns. Each block is in the order of a warp's accumulator registers, so that a lane adds four
// adjacent values.
struct BiasGradient {
  enum class Mode : uint8_t {
    none,
    store,      // writes ds straight to dbias, which has no broadcast axis
    add,        // adds ds atomically to float32 sums
    measure,    // only finds the largest |ds|, which `add_exact` needs
    add_exact,  // adds to doubles, with terms so rounded that every sum is exact in any order
  };
  Mode mode = Mode::none;
  bool aligned = false;  // dbias has q's type and takes 16-byte stores
  void* sums = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;  // in blocks
  // The bits of the largest |ds|, as mode `measure` found it.
  uint32_t* largest = nullptr;
  double terms = 1;  // the most terms that any one sum receives

  // The address of one key's sum, in mode `add`, for a bias that is the same for all queries.
  REGARD_INLINE float* sum_of_key(int32_t batch, int32_t head, int32_t key) const {
    const int64_t block = batch * batch_stride + head * head_stride + key / 8 * column_stride;
    return static_cast<float*>(sums) + block * 16 * 8 + key % 8 / 2 * 4 + key % 2;
  }
};

// The float32 sums of dq in the fused backward. Each tile of queries is in the order of the registers.
struct DqSums {
  float* data = nullptr;
  int64_t tiles_per_head = 0;   // over the whole batch
  int32_t tiles_per_entry = 0;  // 0 when packed

  // The index of the tile that starts at `row`. A packed sequence may start anywhere in a tile, so each
  // sequence is given one spare tile.
  REGARD_INLINE int64_t tile(int32_t batch, int32_t head, int32_t row, int32_t tile_rows) const {
    return head * tiles_per_head + int64_t{batch} * greater(tiles_per_entry, 1) + row / tile_rows;
  }
};

struct Params {
  sm90::TensorMap own_qk, own_vo, other_qk, other_vo, bias;
  // For results that TMA stores. A map whose `box_rows` is 0 stands for no result.
  sm90::TensorMap qk_result, vo_result;
  Problem problem;
  Outputs outputs;
  Gradients gradients;
  Schedule schedule;
  gpu::VisibilitySummary visibility;
  Extras extras;
  ScoreUnits units;
  gpu::Parts parts;  // forward's split-KV buffers
  Divisor page_size;
  // Whether pages are too small for TMA, and are gathered by cp.async.
  bool gathers_pages = false;
  View delta;  // rowsum(dout * out) - dlse, laid out as lse is

  DqSums dq_sums;
  BiasGradient bias_gradient;
  gpu::TermGradients term_gradients;
};

}  // namespace regard::hopper
