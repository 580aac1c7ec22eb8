// Everything that a kernel is told.
#pragma once

#include "arch/cuda/sm90/tensor_map.hpp"
#include "backends/gpu/visibility.hpp"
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

// What a general kernel does to each tile, as bits that one register can hold.
struct Extras {
  static constexpr uint32_t cap = 1;
  static constexpr uint32_t scale = 2;        // it is not safely positive, so it cannot be a unit
  static constexpr uint32_t cap_slope = 4;    // which every gradient but the bias's goes through
  static constexpr uint32_t mapped_bias = 8;  // arrives in shared memory
  static constexpr uint32_t strided_bias = 16;
  static constexpr uint32_t alibi = 32;
  static constexpr uint32_t alibi_in_segments = 64;
  static constexpr uint32_t dropout = 128;
  static constexpr uint32_t dropout_off_grid = 256;  // its origin is not on a cell's edge
  static constexpr uint32_t bias_gradient = 512;
  static constexpr uint32_t mapped_float_bias =
      1024;                                      // arrives in two halves, each the size of a 16-bit tile
  static constexpr uint32_t precise_cap = 2048;  // the hardware's tanh will not do

  uint32_t bits = 0;

  REGARD_INLINE bool has(uint32_t any) const { return (bits & any) != 0; }
  REGARD_INLINE void set(uint32_t bit, bool on) { bits = on ? bits | bit : bits & ~bit; }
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
  float slack = 0;   // how far forward's reference may trail a row's largest score; see softmax.cuh
  gpu::Parts parts;  // of forward's split keys
  Divisor page_size;
  bool gathers_pages = false;
  View delta;  // rowsum(dout * out) - dlse, as lse is laid out

  DqSums dq_sums;
  BiasGradient bias_gradient;
};

}  // namespace regard::hopper
