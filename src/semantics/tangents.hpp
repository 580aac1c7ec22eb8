// The arithmetic of forward-mode and second derivatives. A `t` marks a tangent.
//
// With P the weights, x the scores and s the scaled dot products, lse moves by tlse = sum(P * tx), and
//   tP = P * (tx - tlse),   tout = tP v + P tv.
// Backward has dx = P * dp, where dp = dot(dout, v) - delta. The second pass is its tangent for a fixed dout:
//   tdx = tP * dp + P * tdp,   where tdp = dot(dout, tv) - dot(dout, tout).
// Dropout scales each v, and the sink is one more key whose v is 0.
#pragma once

#include <cfloat>

#include "semantics/scores.hpp"

namespace regard {

// One query's online softmax, with the mean of tx by weight. tP is rounded for its product with v, and
// would lose tx's spread beside a large mean. So tout's sum is always kept about the mean so far.
struct RunningMean {
  float max = -FLT_MAX;  // finite, so that a hidden score less the max is never NaN
  float sum = 0;
  float mean = 0;

  // Before any key. The sink may be -inf.
  REGARD_INLINE static RunningMean of_sink(float sink, float tsink) {
    return sink == -infinity ? RunningMean{} : RunningMean{sink, 1, tsink};
  }

  // Takes the sums of some keys' weights and of their weights times tx, after the old ones have shrunk.
  // Returns how far the mean has moved. tout's sum must lose that much of out's.
  REGARD_INLINE float add(float shrink, float weights, float moment) {
    const float before = mean;
    const float kept = sum * shrink;
    sum = kept + weights;
    if (weights != 0) mean = (kept * mean + moment) / sum;
    return mean - before;
  }

  REGARD_INLINE float reciprocal_sum() const { return sum == 0 ? 0 : 1 / sum; }
};

// Takes a gradient of the capped score, and that gradient's tangent, back through the cap.
template <class Math, class Real>
REGARD_DEVICE void back_through_cap(Real tanh, float softcap, Real ts, Real& gradient, Real& tgradient) {
  const Real slope = cap_derivative<Math>(tanh);
  tgradient = slope * (tgradient - Math::quotient(2 * tanh * ts * gradient, softcap));
  gradient = slope * gradient;
}

// Backward gives the sink -P * delta. This takes delta's place in the second pass.
template <class Real>
REGARD_INLINE Real second_sink_delta(Real tsink, Real tlse, Real delta, Real tdelta) {
  return (tsink - tlse) * delta + tdelta;
}

}  // namespace regard
