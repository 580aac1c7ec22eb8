// Backward's arithmetic on one tile: from scores to weights p, and from dp to ds = p (dp - delta).
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/hopper/bias_gradient.cuh"
#include "backends/hopper/dropout.cuh"
#include "backends/hopper/hiding.cuh"
#include "backends/hopper/scores.cuh"
#include "backends/hopper/terms.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class Derivative {
 public:
  using Tile = Fragment<T.columns>;

  REGARD_SM90 Derivative(const Params& params, Shared<T>& shared, Seat seat)
      : params_(params),
        shared_(shared),
        seat_(seat),
        changes_(params, shared, seat),
        extras_(extras_of<T>(params)) {
    if (extras_.has(Extras::dropout)) key_ = params.problem.dropout.key();
  }

  REGARD_SM90 void begin_item(uint32_t n, uint32_t own) {
    terms_.begin_item(params_, shared_, shared_.steps[n], seat_, own);
  }
  REGARD_SM90 void skip(uint32_t n) const { changes_.skip(n, extras_); }
  REGARD_SM90 Extras extras() const { return extras_; }

  // What needs neither product.
  REGARD_SM90 void begin_step(uint32_t n) {
    terms_.begin_step(shared_, n);
    if constexpr (!T.general()) fetch(0);
  }

  // Waits for both products, and does all that takes a branch.
  REGARD_SM90 void prepare(Tile& scores, Tile& dp, uint32_t n, bool masked) {
    if (extras_.has(Extras::dropout))
      kept_.draw(params_.problem.dropout, key_, shared_.steps[n], seat_, extras_);
    wait_for_products<T.makes_ds() ? 1 : 0>(scores);
    changes_.cap(scores, extras_);
    if constexpr (T.general() && T.makes_ds()) {
      wait_for_products<0>(dp);
      if (subtracts_early()) subtract_deltas(scores, dp);
    }
    changes_.add_terms(scores, n, extras_);
    if constexpr (T.general()) fetch(0);
    if (masked) Hiding<T>(params_, shared_.steps[n], seat_).apply(scores);
    factor_ = params_.unit * log2_e;
    if (terms_.huge()) [[unlikely]] {
      keep_branch(n);
      scores.each(
          [&](float& x, int i) { x = less_max(x, params_.unit, terms_.max(params_, shared_.steps[n], i)); });
      factor_ = log2_e;
    }
  }

  // Leaves the weights in `scores`.
  REGARD_SM90 void weigh(Tile& scores, int slice) {
    scores.each_in(slice, [&](float& x, int i) { x = fast_exp2(fmaf(x, factor_, -offsets_[i])); });
    scores.pin(slice);
    if (slice + 1 < Tile::slices) offsets_ = terms_.offsets(slice + 1);
  }

  // Leaves in `dp` the gradient of the scores, less the softmax scale.
  REGARD_SM90 void differentiate(const Tile& weights, Tile& dp, int slice) {
    const float share = subtracts_early() ? 0 : -1;
    dp.each_in(slice, [&](float& x, int i) { x = weights[i] * fmaf(share, deltas_[i], x); });
    if (slice + 1 < Tile::slices) deltas_ = terms_.deltas(slice + 1);
  }

  REGARD_SM90 bool has_slice_extras() const {
    return T.makes_dv() && extras_.has(Extras::dropout | (T.fused() ? Extras::bias_gradient : 0));
  }

  // Leaves the weights that multiplied v, less dropout's scale.
  REGARD_SM90 void apply_slice_extras(Tile& weights, const Tile& ds, uint32_t n, int slice) {
    if (!T.fused() || extras_.has(Extras::dropout)) kept_.zero_dropped(weights, slice);
    if (T.fused() && extras_.has(Extras::bias_gradient)) {
      if (slice == 0) bias_sums_ = BiasSums<float>(params_.bias_gradient, shared_.steps[n], seat_);
      bias_sums_.add(ds, slice);
    }
  }

 private:
  REGARD_SM90 void fetch(int slice) {
    offsets_ = terms_.offsets(slice);
    if constexpr (T.makes_ds()) deltas_ = terms_.deltas(slice);
  }

  REGARD_SM90 bool subtracts_early() const { return extras_.has(Extras::dropout | Extras::cap_slope); }

  // The cap's slope goes into dp before a bias overwrites the tanh: there are no registers to keep it in.
  REGARD_SM90 void subtract_deltas(const Tile& tanh, Tile& dp) const {
    if (extras_.has(Extras::dropout)) kept_.zero_dropped(dp);
    unrolled<Tile::slices>([&](int slice) {
      const SliceTerm deltas = terms_.deltas(slice);
      dp.each_in(slice,
                 [&](float& x, int i) { x = fmaf(x, params_.problem.dropout.keep_scale, -deltas[i]); });
    });
    if (extras_.has(Extras::cap_slope)) dp.each([&](float& x, int i) { x *= fmaf(-tanh[i], tanh[i], 1); });
  }

  const Params& params_;
  Shared<T>& shared_;
  Seat seat_;
  ScoreChanges<Element, T> changes_;
  TermReader<Element, T> terms_;
  Extras extras_;
  PhiloxKey key_;
  KeptBits<T> kept_;
  BiasSums<float> bias_sums_;
  float factor_ = 0;
  SliceTerm offsets_{}, deltas_{};  // of the next slice
};

}  // namespace regard::hopper
