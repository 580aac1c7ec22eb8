// Stores a query's lse, largest score and softmax statistics, where the call wants them.
#pragma once

#include "arch/cuda/sm90/warp.cuh"
#include "semantics/softmax.hpp"

namespace regard::hopper {

REGARD_SM90 void store_row_results(const Outputs& outputs, FinishedRow<float> finished, int32_t batch,
                                   int32_t head, int32_t row) {
  const auto in = [&](const View& view) { return view.at<float>(view.offset(batch, head, row)); };
  if (outputs.lse.given()) *in(outputs.lse) = finished.lse;
  if (outputs.max_scores.given()) [[unlikely]] {
    *in(outputs.max_scores) = finished.max_score;
  }
  if (outputs.stats.given()) {
    float* pair = in(outputs.stats);
    pair[0] = finished.stats.max;
    pair[outputs.stats.column_stride] = finished.stats.sum;
  }
}

}  // namespace regard::hopper
