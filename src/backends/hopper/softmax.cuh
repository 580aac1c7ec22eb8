// Forward's online softmax over a lane's two rows, with lazy rescaling.
//
// Weights are exp(score - reference). The *reference* stands in for the row's running maximum, and may trail
// it by up to `slack`. So most tiles need no row maximum, no shuffle and no rescaling of `out`: each lane
// only checks that its scores are below a *limit*, which is the reference plus the slack.
//
// If the call wants the exact maximum, a lane's limit is instead the largest score that it has met. A larger
// score raises the limit, and moves the reference only if it exceeds the slack. Limits must be positive; a
// row that has none gets no slack, so that its reference is its maximum.
//
// Scores arrive unscaled. Their `unit` is the positive factor that makes them true scores.
#pragma once

#include "backends/hopper/weights.cuh"

namespace regard::hopper {

// The range of weights that are rounded to 16 bits: they may reach 2^8.
struct WideWeights {
  static constexpr int lift = 0;  // a score equal to the reference gets the weight 2^lift
  static constexpr float slack = 8 * ln_2;
};

// A positive unit for each of a lane's rows.
struct RowUnits {
  float of[2];

  REGARD_SM90 RowUnits(float first, float second) : of{first, second} {}
  REGARD_SM90 RowUnits(float both) : of{both, both} {}  // NOLINT(google-explicit-constructor)
};

template <class Range>
class BasicRunningSoftmax {
 public:
  // Undoes `lift`. `total` applies it to the sum, and the caller must apply it to `out`.
  static constexpr float unlift = 1.0F / (1 << Range::lift);

  // Checks a tile against the limits. If a row's reference must move, its sum and `out` are rescaled.
  template <int Columns, class Sums>
  REGARD_SM90 void admit(Fragment<Columns>& scores, float unit, bool wants_max, Sums& out, bool out_is_zero) {
    const int32_t top[2] = {top_bits(scores, 0), top_bits(scores, 1)};
    if (!any_lane(top[0] >= limit_[0] || top[1] >= limit_[1])) [[likely]] {
      return;
    }
    if (wants_max) {
      const bool stays[2] = {raise_limit(0, top[0], unit), raise_limit(1, top[1], unit)};
      if (!any_lane(!stays[0] || !stays[1])) return;
    }
    // Where a row's maximum is positive, `top` has already found it.
    float maxima[2] = {__int_as_float(row_max(top[0])), __int_as_float(row_max(top[1]))};
    if (any_lane(!(maxima[0] > 0 && maxima[1] > 0))) [[unlikely]] {
      unrolled<2>([&](int half) { maxima[half] = largest(scores, half); });
    }
    move_references(scores, maxima, unit, wants_max, out, out_is_zero);
  }

  // As `admit`, for int8 scores. Those are integers plus a `bias` that makes them positive, and their units
  // change from tile to tile. Returns the bias that the scores still carry. `make_exponents` subtracts it
  // together with the reference, with an error of under two units.
  template <int Columns, class Sums>
  REGARD_SM90 float admit_biased(Fragment<Columns>& scores, float bias, RowUnits units, Sums& out,
                                 bool out_is_zero) {
    const auto may_move = [&](int half) {
      const float top = (__int_as_float(top_bits(scores, half)) - (bias - 2)) * units.of[half];
      return moves(half, top, slack) | is_huge(max_[half]);
    };
    if (!any_lane(may_move(0) | may_move(1))) [[likely]] {
      return bias;
    }
    scores.each([&](float& x, int) { x -= bias; });
    scores.pin();
    keep_order();
    move_references(scores, {largest(scores, 0), largest(scores, 1)}, units, false, out, out_is_zero);
    return 0;
  }

  // After `admit`, each slice goes through `make_exponents`, `make_weights` and `add`, in that order.
  template <int Columns>
  REGARD_SM90 void make_exponents(Fragment<Columns>& scores, int slice, float unit) const {
    scores.each_in(slice, [&](float& x, int i) { x = fmaf(x, unit * log2_e, -offset_[half_of(i)]); });
    scores.pin(slice);
  }

  template <int Columns>
  REGARD_SM90 void make_exponents(Fragment<Columns>& scores, int slice, RowUnits units, float bias) const {
    scores.each_in(slice, [&](float& x, int i) {
      const float factor = units.of[half_of(i)] * log2_e;
      x = fmaf(x, factor, -fmaf(bias, factor, offset_[half_of(i)]));
    });
    scores.pin(slice);
  }

  template <int Columns>
  REGARD_SM90 static void make_weights(Fragment<Columns>& scores, int slice) {
    scores.each_in(slice, [](float& x, int) { x = fast_exp2(x); });
    scores.pin(slice);
  }

  template <int Columns>
  REGARD_SM90 void add(Fragment<Columns>& weights, int slice) {
    weights.each_in(slice, [&](float x, int i) { sum_[half_of(i)] += x; });
    unrolled<2>([&](int half) { pin_value(sum_[half]); });
  }

  // After the last tile, moves the reference to the exact maximum. Returns the factor for the row's `out`.
  REGARD_SM90 float settle(int half, float unit) {
    const float top = row_max(limit_[half] == always ? -infinity : __int_as_float(limit_[half]));
    const float max = __fmul_rn(top, unit);
    return max > max_[half] ? rescale_to(half, max) : 1;
  }

  REGARD_SM90 RowStats total(int half) const { return {max_[half], row_sum(sum_[half]) * unlift}; }

 private:
  // The limit of a row for which every tile must take the slow path.
  static constexpr int32_t always = INT32_MIN;
  static constexpr float slack = Range::slack;

  REGARD_SM90 bool huge(int half) const { return is_huge(max_[half]) && max_[half] != -infinity; }

  // The bits of the lane's largest score in a row, if that is positive. Against a positive limit floats
  // compare as their bits do, and the integer maximum takes three operands in one instruction.
  template <int Columns>
  REGARD_SM90 static int32_t top_bits(const Fragment<Columns>& scores, int half) {
    int32_t top[2] = {INT32_MIN, INT32_MIN};
    unrolled<Columns / 8>([&](int block) {
      const int i = 4 * block + 2 * half;
      top[block % 2] = __vimax3_s32(top[block % 2], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    });
    return max(top[0], top[1]);
  }

  template <int Columns>
  REGARD_SM90 static float largest(const Fragment<Columns>& scores, int half) {
    float top[2] = {-infinity, -infinity};
    unrolled<Columns / 8>([&](int block) {
      unrolled<2>([&](int k) { top[k] = fmaxf(top[k], scores[4 * block + 2 * half + k]); });
    });
    return row_max(fmaxf(top[0], top[1]));
  }

  // Raises the lane's limit to `top`, and returns whether the reference may stay where it is.
  REGARD_SM90 bool raise_limit(int half, int32_t top, float unit) {
    if (limit_[half] == always) return false;
    limit_[half] = max(limit_[half], top);
    return !moves(half, __fmul_rn(__int_as_float(limit_[half]), unit), slack);
  }

  REGARD_SM90 bool moves(int half, float candidate, float allowed) const {
    return candidate - max_[half] > allowed;
  }

  template <int Columns, class Sums>
  REGARD_SM90 void move_references(Fragment<Columns>& scores, const float (&maxima)[2], RowUnits units,
                                   bool wants_max, Sums& out, bool out_is_zero) {
    const float rescale[2] = {move_reference(0, maxima[0], units.of[0], wants_max),
                              move_reference(1, maxima[1], units.of[1], wants_max)};
    if (any_lane(huge(0) || huge(1))) subtract_huge(scores, units);
    if (!out_is_zero) out.scale_rows(rescale);
  }

  // Moves a row's reference if `top` exceeds the slack, and returns the factor for its `out`. Each row
  // decides for itself, so that its bits do not depend on which rows share its warp.
  REGARD_SM90 float move_reference(int half, float top, float unit, bool wants_max) {
    const float candidate = __fmul_rn(top, unit);
    if (!moves(half, candidate, wants_max && limit_[half] == always ? 0 : slack)) return 1;
    const float limit = wants_max ? top : (candidate + slack) * fast_reciprocal(unit);
    limit_[half] = is_huge(candidate) || limit <= 0 ? always : __float_as_int(limit);
    offset_[half] = (is_huge(candidate) ? 0 : candidate * log2_e) - Range::lift;
    return rescale_to(half, candidate);
  }

  REGARD_SM90 float rescale_to(int half, float max) {
    const float factor = fast_exp2((max_[half] - max) * log2_e);
    sum_[half] *= factor;
    max_[half] = max;
    return factor;
  }

  // Subtracts a huge reference from its row's scores here, since `offset_` cannot hold it; see weights.cuh.
  template <int Columns>
  REGARD_SM90 void subtract_huge(Fragment<Columns>& scores, RowUnits units) const {
    keep_branch(gridDim.y);
    unrolled<2>([&](int half) {
      const float there = huge(half) ? units.of[half] : 1;
      const float max = huge(half) ? max_[half] : 0;
      const float back = huge(half) ? fast_reciprocal(units.of[half]) : 1;
      scores.each([&](float& x, int i) { x = half_of(i) == half ? less_max(x, there, max) * back : x; });
    });
  }

  // For each row: its reference, the lane's share of its sum, and what is subtracted from its exponents.
  float max_[2] = {-infinity, -infinity};
  float sum_[2] = {0, 0};
  float offset_[2] = {0, 0};
  int32_t limit_[2] = {always, always};  // the bits of the least score that takes the slow path
};

using RunningSoftmax = BasicRunningSoftmax<WideWeights>;

}  // namespace regard::hopper
