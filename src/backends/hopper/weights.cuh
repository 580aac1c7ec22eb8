// From scores to softmax weights, in backward, where each query's statistics are known.
//
// A weight is exp2(score * factor - offset): one multiply-add and one exponential. Beside a huge maximum
// that would lose the sum, and the product's rounding error alone could overflow. There the maximum is
// subtracted first, from the same float32 score that forward saw.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

// Below this, the short form is off by no more than 2^-14.
REGARD_SM90 bool is_huge(float max) { return fabsf(max) > 256; }

// Never fused into one instruction, so that the largest score gives exactly 0.
REGARD_SM90 float less_max(float score, float unit, float max) { return __fmul_rn(score, unit) - max; }

struct QueryTerms {
  RowStats stats;
  float delta = 0;

  // The dout of a row without weight may hold anything.
  REGARD_SM90 float live_delta() const { return stats.sum == 0 ? 0 : delta; }

  REGARD_SM90 bool finite() const { return fabsf(stats.max + stats.sum + live_delta()) < infinity; }

  REGARD_SM90 float offset(bool max_subtracted) const {
    return stats.sum == 0 ? infinity : __log2f(stats.sum) + (max_subtracted ? 0 : stats.max * log2_e);
  }
};

// Where a tile of queries has its terms in global memory.
class QueryTermSource {
 public:
  REGARD_SM90 QueryTermSource(const Params& params, const Step& step, TokenTile queries)
      : layout_(params.outputs.stats),
        stats_(layout_.at<float>(layout_.offset(step.batch, step.head, queries.row))),
        deltas_(params.delta.at<float>(params.delta.offset(step.batch, step.head) + queries.row)),
        count_(queries.count) {}

  // A row that is not real gives weights of 0.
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
