// Forward's running softmax over a lane's two rows.
//
// Weights are taken against a reference that is allowed to trail the true maximum by a factor of 2^8. So
// most tiles need no maximum, no shuffle and no rescaling, only the knowledge that no score is too large.
// A call that wants the maximum itself allows no such slack.
#pragma once

#include "backends/hopper/weights.cuh"

namespace regard::hopper {

class RunningSoftmax {
 public:
  // Readies a tile of scores in `unit`s to become weights. Where a reference moves, `out` is rescaled with
  // the sum.
  template <int Columns, int Dim>
  REGARD_SM90 void admit(Fragment<Columns>& scores, float unit, float slack, Fragment<Dim>& out,
                         bool out_is_zero) {
    if (!any_lane(near_a_limit(scores))) [[likely]] {
      return;
    }
    const float rescale[2] = {move_reference(0, largest(scores, 0), unit, slack),
                              move_reference(1, largest(scores, 1), unit, slack)};
    if (any_lane(huge(0) || huge(1))) subtract_huge(scores, unit);
    if (!out_is_zero) out.each([&](float& x, int i) { x *= rescale[half_of(i)]; });
  }

  // Then each slice takes these three steps.
  template <int Columns>
  REGARD_SM90 void make_exponents(Fragment<Columns>& scores, int slice, float unit) const {
    scores.each_in(slice, [&](float& x, int i) { x = fmaf(x, unit * log2_e, -offset_[half_of(i)]); });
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

  REGARD_SM90 RowStats total(int half) const { return {max_[half], row_sum(sum_[half])}; }

 private:
  static constexpr int32_t always = INT32_MIN;

  REGARD_SM90 bool huge(int half) const { return is_huge(max_[half]) && max_[half] != -infinity; }

  // The bits of the least score that might move this reference.
  REGARD_SM90 static int32_t limit_for(float reference, float unit, float slack) {
    const float limit = (reference + slack) * fast_reciprocal(unit);
    return is_huge(reference) || limit <= 0 ? always : __float_as_int(limit);
  }

  // Against a positive limit, floats compare as their bits do, and one instruction takes three integers.
  template <int Columns>
  REGARD_SM90 bool near_a_limit(const Fragment<Columns>& scores) const {
    int32_t top[2][2] = {{INT32_MIN, INT32_MIN}, {INT32_MIN, INT32_MIN}};
    unrolled<Columns / 4>([&](int pair) {
      int32_t& so_far = top[pair % 2][pair / 2 % 2];
      so_far = __vimax3_s32(so_far, __float_as_int(scores[2 * pair]), __float_as_int(scores[2 * pair + 1]));
    });
    return max(top[0][0], top[0][1]) >= limit_[0] || max(top[1][0], top[1][1]) >= limit_[1];
  }

  template <int Columns>
  REGARD_SM90 static float largest(const Fragment<Columns>& scores, int half) {
    float top[2] = {-infinity, -infinity};
    unrolled<Columns / 8>([&](int block) {
      unrolled<2>([&](int k) { top[k] = fmaxf(top[k], scores[4 * block + 2 * half + k]); });
    });
    return row_max(fmaxf(top[0], top[1]));
  }

  // Each row decides for itself, so that its bits do not depend on its neighbours.
  REGARD_SM90 float move_reference(int half, float top, float unit, float slack) {
    const float candidate = __fmul_rn(top, unit);
    if (!(candidate - max_[half] > slack)) return 1;
    const float factor = fast_exp2((max_[half] - candidate) * log2_e);

    sum_[half] *= factor;
    max_[half] = candidate;
    offset_[half] = is_huge(candidate) ? 0 : candidate * log2_e;
    limit_[half] = limit_for(candidate, unit, slack);
    return factor;
  }

  template <int Columns>
  REGARD_SM90 void subtract_huge(Fragment<Columns>& scores, float unit) const {
    keep_branch(gridDim.y);
    unrolled<2>([&](int half) {
      const float there = huge(half) ? unit : 1;
      const float max = huge(half) ? max_[half] : 0;
      const float back = huge(half) ? fast_reciprocal(unit) : 1;
      scores.each([&](float& x, int i) { x = half_of(i) == half ? less_max(x, there, max) * back : x; });
    });
  }

  float max_[2] = {-infinity, -infinity};
  float sum_[2] = {0, 0};
  float offset_[2] = {0, 0};
  int32_t limit_[2] = {always, always};
};

}  // namespace regard::hopper
