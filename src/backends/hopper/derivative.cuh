// Backward's elementwise arithmetic on one tile: from scores to weights p, and from dp to ds = p (dp -
// delta). A step calls `begin_step` and `prepare`, and then `weigh` and `differentiate` on each slice.
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/hopper/dropout.cuh"
#include "backends/hopper/hiding.cuh"
#include "backends/hopper/score_function.cuh"
#include "backends/hopper/scores.cuh"
#include "backends/hopper/terms.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class Derivative {
 public:
  using Tile = Fragment<T.columns>;

  REGARD_SM90 Derivative(const Params& params, Shared<T>& shared, Consumer consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        changes_(params, shared, consumer),
        extras_(extras_of<T>(params)) {}

  REGARD_SM90 void begin_item(uint32_t n, uint32_t own) {
    terms_.begin_item(params_, shared_, shared_.steps[n], consumer_, own);
  }
  REGARD_SM90 void skip(uint32_t n) const { changes_.skip(n, extras_); }
  REGARD_SM90 ExtrasOf<T> extras() const { return extras_; }

  // The part of a step that needs neither the scores nor dp.
  REGARD_SM90 void begin_step(uint32_t n) {
    terms_.begin_step(shared_, n);
    if constexpr (T.plain() && !T.has(folded)) fetch(0);
  }

  // In a `folded` kernel, each of these ends its product with a slice that subtracts the queries' terms.
  REGARD_SM90 void fold_into_scores(Tile& scores) {
    if constexpr (T.has(folded)) terms_.add_offsets(scores);
  }
  REGARD_SM90 void fold_into_dp(Tile& dp) {
    if constexpr (T.has(folded)) terms_.add_deltas(dp);
  }

  // Waits for the scores, and applies all options and masking, so that the loop over slices has no branch.
  // The first warpgroup of a pair has no dp. In its place it gets the slope of the cap or the score function.
  REGARD_SM90 void prepare(Tile& scores, Tile& dp, uint32_t n, bool masked) {
    draw(n);
    FunctionOf<T> function(params_, shared_.steps[n], consumer_);
    function.begin_step(shared_.steps[n]);
    wait_for_products<T.has(paired) ? 0 : 1>(scores);
    changes_.cap(scores, extras_);
    if constexpr (T.general() && !T.has(paired)) {
      wait_for_products<0>(dp);
      if (subtracts_early()) subtract_deltas(dp);
    }
    // This must precede the bias, which overwrites the tanh: there are no registers for a copy.
    if (extras_.has(Extras::cap_slope)) {
      dp.each([&](float& x, int i) { x = (T.has(paired) ? 1 : x) * cap_derivative<FastMath>(scores[i]); });
    } else if constexpr (T.has(paired)) {
      dp.each([](float& x, int) { x = 1; });
    }
    changes_.add_terms(scores, n, extras_);
    if constexpr (T.has_function()) apply(function, scores, dp, n, masked);
    if constexpr (!T.plain() && !T.has(folded)) fetch(0);
    if (masked) [[unlikely]] {
      Hiding<T>(params_, shared_.steps[n], consumer_).apply(scores);
    }
    factor_ = params_.units.last * log2_e;
    if (terms_.huge()) [[unlikely]] {
      subtract_maxima(scores, n);
    }
  }

  // Replaces `prepare` and `await_dp` in the second warpgroup of a pair, which has no scores.
  REGARD_SM90 void prepare_dp(Tile& dp, uint32_t n) {
    draw(n);
    wait_for_products<0>(dp);
    if (subtracts_early()) subtract_deltas(dp);
    fetch(0);
  }

  // Turns one slice of `scores` into weights.
  REGARD_SM90 void weigh(Tile& scores, int slice) {
    scores.each_in(slice, [&](float& x, int i) {
      x = fast_exp2(T.has(folded) ? x * factor_ : fmaf(x, factor_, -offsets_[i]));
    });
    scores.pin(slice);
    if constexpr (!T.has(folded)) {
      if (slice + 1 < Tile::slices) offsets_ = terms_.offsets(slice + 1);
    }
  }

  // Waits for dp. On a `folded` kernel's slow path the product did not subtract delta, so this does.
  REGARD_SM90 void await_dp(Tile& dp, uint32_t n) {
    if constexpr (!T.general()) wait_for_products<0>(dp);
    if (T.has(folded) && terms_.huge()) [[unlikely]] {
      each_query(dp, n, [](float& x, QueryTerms query) { x -= query.live_delta(); });
    }
  }

  // Turns one slice of `dp` into ds. The softmax scale is applied later, to dq and dk.
  REGARD_SM90 void differentiate(const Tile& weights, Tile& dp, int slice) {
    const float share = subtracts_early() ? 0 : -1;
    dp.each_in(slice,
               [&](float& x, int i) { x = weights[i] * (T.has(folded) ? x : fmaf(share, deltas_[i], x)); });
    if constexpr (!T.has(folded)) {
      if (slice + 1 < Tile::slices) deltas_ = terms_.deltas(slice + 1);
    }
  }

  // Zeroes the weights that dropout dropped, for dv. Dropout's scale is applied later, to dv.
  REGARD_SM90 void drop(Tile& weights, int slice) const { kept_.zero_dropped(weights, slice); }

 private:
  REGARD_SM90 void fetch(int slice) {
    offsets_ = terms_.offsets(slice);
    deltas_ = terms_.deltas(slice);
  }

  REGARD_SM90 void draw(uint32_t n) {
    // A pair drops by these bits even without dropout. Setting them also frees their registers between steps.
    kept_.keep_all();
    if (extras_.has(Extras::dropout))
      kept_.draw(params_.problem.dropout, shared_.dropout_key, shared_.steps[n], consumer_, extras_);
  }

  REGARD_SM90 static TokenTile queries_of(const Step& step) {
    return T.owns_queries() ? step.own : step.other;
  }

  // The query of the lane's value i, in its tile, is the sum of these two.
  REGARD_SM90 int first_query() const { return T.owns_queries() ? consumer_.row(0) : lane_column(); }
  REGARD_SM90 static int query_of(int i) { return T.owns_queries() ? 8 * half_of(i) : column_of(i); }

  // Applies the score function to the scores, and takes dp back through it.
  REGARD_SM90 void apply(FunctionOf<T>& function, Tile& scores, Tile& dp, uint32_t n, bool masked) const {
    const Step& step = shared_.steps[n];
    if (masked) Hiding<T>(params_, step, consumer_).apply(dp, 0);
    // On the slow path the offsets lack the maxima, which are read from global memory. Otherwise this
    // source is given no rows, and returns maxima of 0.
    const QueryTermSource huge(params_, step, terms_.huge() ? queries_of(step) : TokenTile{});
    const int first = first_query();
    function.apply(scores, dp, [&](float score, int i) {
      return fast_exp2(fmaf(score - huge.stats(first + query_of(i)).max, log2_e, -terms_.offsets(i / 8)[i]));
    });
  }

  // The slow path for a tile in which some query has a huge maximum; see weights.cuh.
  REGARD_SM90 void subtract_maxima(Tile& scores, uint32_t n) {
    keep_branch(n);
    each_query(scores, n, [&](float& x, QueryTerms query) {
      x = less_max(x, params_.units.last, query.stats.max);
      if constexpr (T.has(folded)) x = fmaf(x, log2_e, -query.offset(true));
    });
    factor_ = T.has(folded) ? 1 : log2_e;
  }

  // Calls body(value, its query's terms). Slow, since it reads them from global memory.
  template <class Body>
  REGARD_SM90 void each_query(Tile& tile, uint32_t n, Body body) const {
    const Step& step = shared_.steps[n];
    const QueryTermSource source(params_, step, queries_of(step));
    const int first = first_query();
    tile.each([&](float& x, int i) {
      body(x, source.load(first + query_of(i)));
      if (i % 4 != 3) return;
      unrolled<4>([&](int k) { pin_value(tile[i - k]); });
      keep_order();
    });
  }

  // Whether `prepare` subtracts delta from dp, and not `differentiate`.
  REGARD_SM90 bool subtracts_early() const {
    return T.has_function() || extras_.has(Extras::dropout | Extras::cap_slope);
  }

  // Applies dropout to dp, and subtracts delta.
  REGARD_SM90 void subtract_deltas(Tile& dp) const {
    if (extras_.has(Extras::dropout)) kept_.zero_dropped(dp);
    unrolled<Tile::slices>([&](int slice) {
      const SliceTerm deltas = terms_.deltas(slice);
      dp.each_in(slice,
                 [&](float& x, int i) { x = fmaf(x, params_.problem.dropout.keep_scale, -deltas[i]); });
    });
  }

  const Params& params_;
  Shared<T>& shared_;
  Consumer consumer_;
  ScoreChanges<Element, T> changes_;
  TermReader<Element, T> terms_;
  ExtrasOf<T> extras_;
  KeptBits<T> kept_;

  float factor_ = 0;
  SliceTerm offsets_{}, deltas_{};  // read ahead, for the next slice
};

}  // namespace regard::hopper
