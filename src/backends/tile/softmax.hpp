// The online softmax of a wave's rows.
#pragma once

#include <cfloat>

#include "backends/gpu/math.hpp"
#include "backends/tile/fragments.hpp"
#include "semantics/softmax.hpp"

namespace regard::tile {

template <class Arch, int Rows>
class RunningSoftmax {
 public:
  static constexpr int lane_rows = Tile<Arch, Rows, side>::lane_rows;

  // `weigh` is given the scores divided by `scale`, which must be positive. Unless `exact`, a row's max moves
  // only when a weight would pass 2^8, so that most steps rescale nothing.
  REGARD_DEVICE explicit RunningSoftmax(float scale, bool exact)
      : scale_(scale), slack_(exact ? 0 : 8 * ln_2 * Arch::reciprocal(scale)) {
    REGARD_UNROLL
    for (float& max : max_) max = -FLT_MAX;  // finite, so that a hidden score less the max is never NaN
  }

  // Turns scores into unnormalised weights, and rescales `out` to the new maxima. `Quick` folds the
  // subtraction of the max into the multiply-add before exp2. That saves an instruction for each score, at a
  // relative error of up to 2^-17, and is skipped where a max is large. Zeros need no rescaling.
  template <bool Quick, int Columns, int Width>
  REGARD_DEVICE void weigh(Tile<Arch, Rows, Columns>& scores, Tile<Arch, Rows, Width>& out,
                           bool out_is_zero = false) {
    constexpr float quick_limit = 256;
    const float to_exponent = scale_ * log2_e;
    raise_maxima(scores, out, out_is_zero);
    float offset[lane_rows];
    bool large = false;
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r) {
      offset[r] = max_[r] * to_exponent;
      large |= __builtin_fabsf(offset[r]) > quick_limit;
    }
    if (!Quick || Arch::any(large)) {
      scores.for_each([&](float& x, int r, int) { x -= max_[r]; });
      REGARD_UNROLL
      for (float& value : offset) value = 0;
    }
    scores.for_each([&](float& x, int r, int) {
      x = Arch::exp2(__builtin_fmaf(x, to_exponent, -offset[r]));
      sum_[r] += x;
    });
  }

  // All of a wave's lanes must call it together. The sink may be -inf.
  REGARD_DEVICE FinishedRow<float> finish(int r, float sink) const {
    const float sum = across_row(sum_[r], arch::Sum{});
    return finish_row<gpu::Math<Arch>>({sum == 0 ? -infinity : Arch::product(max_[r], scale_), sum}, sink);
  }

 private:
  template <int Columns, int Width>
  REGARD_DEVICE void raise_maxima(Tile<Arch, Rows, Columns>& scores, Tile<Arch, Rows, Width>& out,
                                  bool out_is_zero) {
    float max[lane_rows];
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r) max[r] = max_[r];
    scores.for_each([&](float x, int r, int) { max[r] = __builtin_fmaxf(max[r], x); });
    const auto moves = [&](int r) { return max[r] - max_[r] > slack_; };
    bool some_move = false;
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r) some_move |= moves(r);
    if (!Arch::any(some_move)) return;

    float factor[lane_rows];
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r) {
      max[r] = across_row(max[r], arch::Greatest{});
      if (!moves(r)) max[r] = max_[r];
      factor[r] = Arch::exp2((max_[r] - max[r]) * (scale_ * log2_e));
      max_[r] = max[r];
      sum_[r] *= factor[r];
    }
    if (!out_is_zero) out.for_each([&](float& x, int r, int) { x *= factor[r]; });
  }

  template <class Join>
  REGARD_DEVICE static float across_row(float value, Join join) {
    return arch::reduce<Arch, Arch::Layout::row_lanes>(value, join);
  }

  float scale_;
  float slack_;
  float max_[lane_rows];
  float sum_[lane_rows] = {};  // over this lane's columns
};

}  // namespace regard::tile
