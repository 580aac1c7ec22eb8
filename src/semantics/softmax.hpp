// How a query's softmaxes over disjoint sets of keys merge, and how its sink joins them. They merge by
// maximum and sum, never by lse, which loses the sum beside a huge score.
//
// `Math` has a type `Real`, and `exp`, `log` and `reciprocal` of it.
#pragma once

#include "semantics/problem.hpp"

namespace regard {

// exp(x - max), for x <= max. It is 0 where both are -inf.
template <class Math>
REGARD_DEVICE auto weight_of(typename Math::Real x, float max) {
  return Math::exp(x - (max == -infinity ? 0 : max));
}

template <class Real>
struct MergedRow {
  float max;
  Real sum;
  Real own_factor, other_factor;  // for each part's weighted sum of values
};

template <class Math>
REGARD_DEVICE MergedRow<typename Math::Real> merge_rows(RowStats own, RowStats other) {
  const float max = __builtin_fmaxf(own.max, other.max);
  const auto own_factor = weight_of<Math>(own.max, max);
  const auto other_factor = weight_of<Math>(other.max, max);
  return {max, own.sum * own_factor + other.sum * other_factor, own_factor, other_factor};
}

template <class Real>
struct FinishedRow {
  RowStats stats;
  float lse = -infinity;
  Real factor = 0;              // turns the weighted sum of values into `out`, apart from dropout's scale
  float max_score = -infinity;  // exact only if the maximum in `keys` was exact
};

// Joins the sink, and finishes a query's softmax. `keys` covers all of the query's keys; if its sum is 0, its
// maximum must not exceed the sink. Pass a sink of -inf for a query that has none, or is padding.
template <class Math>
REGARD_DEVICE FinishedRow<typename Math::Real> finish_row(RowStats keys, float sink) {
  MergedRow<typename Math::Real> row{keys.max, keys.sum, 1, 0};
  if (sink != -infinity) row = merge_rows<Math>(keys, {sink, 1});
  const auto [max, sum, factor, of_sink] = row;
  if (sum == 0) return {};
  return {{max == -infinity ? 0 : max, static_cast<float>(sum)},
          static_cast<float>(max + Math::log(sum)),
          factor * Math::reciprocal(sum),
          keys.sum > 0 ? keys.max : keys.sum - infinity};  // -inf, or NaN if the sum is NaN
}

}  // namespace regard
