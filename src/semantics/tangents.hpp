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

// One query's online softmax, with the running mean of tx weighted by P. Kernels round P * (tx - mean) for
// its product with v, since P * tx would lose the differences between keys where the mean is large. So tout's
// accumulator is always centred on the mean so far.
struct RunningMean {
  float max = -FLT_MAX;  // finite, so that a hidden score less the max is never NaN
  float sum = 0;
  float mean = 0;

  // The state before any key. The sink may be -inf.
  REGARD_INLINE static RunningMean of_sink(float sink, float tsink) {
    return sink == -infinity ? RunningMean{} : RunningMean{sink, 1, tsink};
  }

  // Adds a tile of keys. `shrink` rescales the earlier sum, `weights` is the tile's sum of weights, and
  // `moment` its sum of weights times tx. Returns how far the mean has moved: the caller must subtract that
  // times out's accumulator from tout's.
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

// In backward the sink's gradient is -P * delta. In the second pass it is -P times this.
template <class Real>
REGARD_INLINE Real second_sink_delta(Real tsink, Real tlse, Real delta, Real tdelta) {
  return (tsink - tlse) * delta + tdelta;
}

}  // namespace regard
