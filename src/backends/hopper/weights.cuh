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

  // A row that is not real, or has no weight at all, gives weights of 0.
  REGARD_SM90 static QueryTerms load(const Params& params, const Step& step, TokenTile queries, int row,
                                     bool with_delta = true) {
    if (row >= queries.count) return {};
    const View& stats = params.outputs.stats;
    const float* pair = stats.at<float>(stats.offset(step.batch, step.head, queries.row + row));
    const View& delta = params.delta;
    return {{pair[0], pair[stats.column_stride]},
            with_delta ? *delta.at<float>(delta.offset(step.batch, step.head, queries.row + row)) : 0};
  }

  // The dout of a row without weight may hold anything.
  REGARD_SM90 float live_delta() const { return stats.sum == 0 ? 0 : delta; }

  REGARD_SM90 float offset(bool max_subtracted) const {
    return stats.sum == 0 ? infinity : __log2f(stats.sum) + (max_subtracted ? 0 : stats.max * log2_e);
  }
};

}  // namespace regard::hopper
