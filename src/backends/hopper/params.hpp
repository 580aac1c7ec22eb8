// Everything that a kernel is told.
#pragma once

#include "arch/cuda/sm90/tensor_map.hpp"
#include "backends/gpu/scatter.hpp"
#include "backends/gpu/visibility.hpp"
#include "backends/hopper/extras.hpp"
#include "backends/hopper/schedule.hpp"
#include "semantics/scores.hpp"

namespace regard::hopper {

using gpu::block_tokens;

// TMA fetches a page's rows with one copy. Below this many, copies of 16 bytes are the faster.
inline constexpr int least_page_piece = 16;

// What a dq kernel does about the bias's gradient. Sums lie in blocks of 16 rows by 8 columns, each in the
// order of a fragment's registers.
struct BiasGradient {
  enum class Mode : uint8_t {
    none,
    store,      // in dbias itself, which has no broadcast axis
    add,        // to floats
    measure,    // only finds the largest term, for the next mode
    add_exact,  // to doubles, rounding each term so that no sum rounds and their order cannot matter
  };
  Mode mode = Mode::none;
  bool aligned = false;  // dbias has q's type and takes 16-byte stores
  void* sums = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;  // in blocks
  uint32_t* largest = nullptr;
  double terms = 1;  // the most that one sum gets

  // In mode `add`, for a bias that is the same for all queries.
  REGARD_INLINE float* sum_of_key(int32_t batch, int32_t head, int32_t key) const {
    const int64_t block = batch * batch_stride + head * head_stride + key / 8 * column_stride;
    return static_cast<float*>(sums) + block * 16 * 8 + key % 8 / 2 * 4 + key % 2;
  }
};

// Where fused backward sums dq: floats, for each head and each tile of queries in the order of the registers.
struct DqSums {
  float* data = nullptr;
  int64_t tiles_per_head = 0;   // over the whole batch
  int32_t tiles_per_entry = 0;  // 0 when packed

  // A packed sequence may start anywhere in a tile, so each gets one to spare.
  REGARD_INLINE int64_t tile(int32_t batch, int32_t head, int32_t row, int32_t tile_rows) const {
    return head * tiles_per_head + int64_t{batch} * greater(tiles_per_entry, 1) + row / tile_rows;
  }
};

struct Params {
  sm90::TensorMap own_qk, own_vo, other_qk, other_vo, bias;
  sm90::TensorMap qk_result, vo_result;  // of staged results; without rows where there is none
  Problem problem;
  Outputs outputs;
  Gradients gradients;
  Schedule schedule;
  gpu::VisibilitySummary visibility;
  Extras extras;
  ScoreUnits units;
  gpu::Parts parts;  // of forward's split keys
  Divisor page_size;
  bool gathers_pages = false;
  View delta;  // rowsum(dout * out) - dlse, as lse is laid out

  DqSums dq_sums;
  BiasGradient bias_gradient;
  gpu::TermGradients term_gradients;
};

}  // namespace regard::hopper
