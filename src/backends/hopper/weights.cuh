// How backward recomputes the softmax weights from the statistics that forward saved.
//
// A weight is normally exp2(score * factor - offset), where a query's *offset* is its lse in base 2. That
// takes one multiply-add and one exponential. But beside a *huge* maximum, such as a bias of -1e9 gives, the
// offset would lose log(sum), and the rounding error of score * factor alone could overflow the exponential.
// So a slow path first subtracts the maximum, from the same float32 score that forward saw.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

// Up to this magnitude, the single multiply-add errs by no more than 2^-14.
REGARD_SM90 bool is_huge(float max) { return fabsf(max) > 256; }

// score * unit - max, never fused into one instruction, so that the largest score gives exactly 0.
REGARD_SM90 float less_max(float score, float unit, float max) { return __fmul_rn(score, unit) - max; }

// A query's *terms*: its softmax statistics, and delta = rowsum(dout * out) - dlse.
struct QueryTerms {
  RowStats stats;
  float delta = 0;

  // A query that sees no key may have anything in dout, even NaN, so its delta counts as 0.
  REGARD_SM90 float live_delta() const { return stats.sum == 0 ? 0 : delta; }

  REGARD_SM90 bool finite() const { return fabsf(stats.max + stats.sum + live_delta()) < infinity; }

  REGARD_SM90 float offset(bool max_subtracted) const {
    return stats.sum == 0 ? infinity : __log2f(stats.sum) + (max_subtracted ? 0 : stats.max * log2_e);
  }
};

// Reads the terms of a tile of queries from global memory.
class QueryTermSource {
 public:
  REGARD_SM90 QueryTermSource(const Params& params, const Step& step, TokenTile queries)
      : layout_(params.outputs.stats),
        stats_(layout_.at<float>(layout_.offset(step.batch, step.head, queries.row))),
        deltas_(params.delta.at<float>(params.delta.offset(step.batch, step.head) + queries.row)),
        count_(queries.count) {}

  // A row past the tile's count gets a sum of 0, which makes its weights 0.
  REGARD_SM90 RowStats stats(int row) const {
    const float* pair = stats_ + row * layout_.row_stride;
    return row < count_ ? RowStats{pair[0], pair[layout_.column_stride]} : RowStats{};
  }

  REGARD_SM90 QueryTerms load(int row) const { return {stats(row), row < count_ ? deltas_[row] : 0}; }

 private:
  const View& layout_;
  const float* stats_;
  const float* deltas_;
  int32_t count_;
};

}  // namespace regard::hopper
