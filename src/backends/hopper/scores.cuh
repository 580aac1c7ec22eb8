// The options that change a score: softcap, bias and ALiBi. Forward and backward must round alike here,
// or a huge score would not cancel against its own maximum.
#pragma once

#include "backends/hopper/shared.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class ScoreChanges {
 public:
  using Scores = Fragment<T.columns>;

  REGARD_SM90 ScoreChanges(const Params& params, Shared<T>& shared, Seat seat)
      : params_(params), problem_(params.problem), shared_(shared), seat_(seat) {}

  // With a softcap, leaves the tanh.
  REGARD_SM90 void cap(Scores& scores, Extras extras) const {
    if (!extras.has(Extras::cap | Extras::scale)) return;
    const float factor = extras.has(Extras::cap) ? params_.scale_over_cap : problem_.scale;
    scores.each([&](float& x, int) { x = __fmul_rn(x, factor); });
    if (extras.has(Extras::cap)) scores.each([&](float& x, int) { x = fast_tanh(x); });
  }

  REGARD_SM90 void add_terms(Scores& scores, uint32_t n, Extras extras) const {
    const Step& step = shared_.steps[n];
    if (extras.has(Extras::mapped_bias)) add_shared_bias(scores, n);
    if (!extras.has(Extras::mapped_float_bias | Extras::strided_bias | Extras::alibi |
                    Extras::alibi_in_segments))
      return;
    if (extras.has(Extras::mapped_float_bias)) add_shared_float_bias(scores, n);
    if (extras.has(Extras::strided_bias)) [[unlikely]] {
      if (problem_.bias.dtype == DType::float32) {
        add_global_bias<float>(scores, step);
      } else {
        add_global_bias<uint16_t>(scores, step);
      }
    }
    if (extras.has(Extras::alibi)) add_alibi(scores, step);
    if (extras.has(Extras::alibi_in_segments)) [[unlikely]] {
      add_alibi_in_segments(scores, step);
    }
  }

  // In place of `add_terms`, for a step that this warp has no part in.
  REGARD_SM90 void skip(uint32_t n, Extras extras) const {
    const auto pass_over = [&](uint32_t use) {
      shared_.bias_ring.wait(use);
      shared_.bias_ring.release(use);
    };
    if (extras.has(Extras::mapped_bias)) pass_over(n);
    if (extras.has(Extras::mapped_float_bias)) unrolled<2>([&](int part) { pass_over(2 * n + part); });
  }

 private:
  // Or all of a tile's reads are made at once, and spill.
  REGARD_SM90 static void end_piece(Scores& scores) {
    scores.pin();
    keep_order();
  }

  REGARD_SM90 void add_shared_bias(Scores& scores, uint32_t n) const {
    if constexpr (T.bias_stages > 0) {
      const float unit = params_.capped_unit;
      shared_.bias_ring.wait(n);
      unrolled<T.columns / 16>([&](int block) {
        uint32_t pair[4];
        if constexpr (T.owns_queries()) {
          shared_.bias[n].read(seat_.first_row(), 16 * block, pair);
        } else {
          shared_.bias[n].read_transposed(16 * block, seat_.first_row(), pair);
        }
        unrolled<8>([&](int k) {
          scores[8 * block + k] = fmaf(scores[8 * block + k], unit, unpack<Element>(pair[k / 2], k % 2));
        });
      });
      shared_.bias_ring.release(n);
    }
  }

  REGARD_SM90 void add_shared_float_bias(Scores& scores, uint32_t n) const {
    if constexpr (T.bias_stages > 0) {
      constexpr int blocks = T.columns / 2 / 8;
      const float unit = params_.capped_unit;
      const uint32_t first_row = seat_.row(0);
      const uint32_t mine = lane_column();
      unrolled<2>([&](int part) {
        const auto& tile = shared_.float_bias(2 * n + part);
        shared_.bias_ring.wait(2 * n + part);
        unrolled<2 * blocks>([&](int k) {
          const uint32_t own = first_row + k % 2 * 8;
          const uint32_t other = k / 2 * 8 + mine;
          const float2 pair = T.owns_queries() ? tile.template at<float2>(own, 2 * other)
                                               : float2{tile.template at<float>(other, 2 * own),
                                                        tile.template at<float>(other + 1, 2 * own)};
          const int i = 4 * blocks * part + 2 * k;
          scores[i] = fmaf(scores[i], unit, pair.x);
          scores[i + 1] = fmaf(scores[i + 1], unit, pair.y);
          if (k % 8 == 7) end_piece(scores);
        });
        shared_.bias_ring.release(2 * n + part);
      });
    }
  }

  template <class Stored>
  REGARD_SM90 void add_global_bias(Scores& scores, const Step& step) const {
    const View& bias = problem_.bias;
    const int64_t own_stride = T.owns_queries() ? bias.row_stride : bias.column_stride;
    const int64_t other_stride = T.owns_queries() ? bias.column_stride : bias.row_stride;
    const float unit = params_.capped_unit;
    unrolled<2>([&](int half) {
      const int row = seat_.row(half);
      const int columns = (row < step.own.count ? step.other.count : 0) - lane_column();
      const Stored* next =
          bias.at<Stored>(bias.offset(step.batch, step.head) + (step.own.begin + row) * own_stride +
                          (step.other.begin + lane_column()) * other_stride);
      scores.each([&](float& x, int i) {
        if (half_of(i) != half) return;
        const Stored stored = column_of(i) < columns ? __ldg(next) : 0;
        next += i % 2 == 0 ? other_stride : 7 * other_stride;
        if constexpr (std::is_same_v<Stored, float>) {
          x = fmaf(x, unit, stored);
        } else {
          x = fmaf(x, unit, unpack<Element>(stored, 0));
        }
        if (i % 32 == 29 + 2 * half) end_piece(scores);
      });
    });
  }

  REGARD_SM90 void add_alibi(Scores& scores, const Step& step) const {
    const float slope = -step.slope;
    const float distance = step.diagonal + static_cast<float>(seat_.row(0) - lane_column());
    scores.each([&](float& x, int i) {
      x = fmaf(slope, fabsf(distance + static_cast<float>(8 * half_of(i) - column_of(i))), x);
    });
  }

  REGARD_SM90 void add_alibi_in_segments(Scores& scores, const Step& step) const {
    const float slope = -step.slope;
    const auto own = [&](int half) {
      return segment_token(params_.own_segments, own_side<T>(problem_), step.batch,
                           step.own.begin + seat_.row(half))
          .position;
    };
    const int32_t position[2] = {own(0), own(1)};
    const SegmentToken* others =
        &segment_token(params_.other_segments, other_side<T>(problem_), step.batch, step.other.begin) +
        lane_column();
    const int columns = step.other.count - lane_column();
    scores.each([&](float& x, int i) {
      const int32_t other = column_of(i) < columns ? __ldg(&others[column_of(i)].position) : 0;
      x = fmaf(slope, static_cast<float>(__sad(position[half_of(i)], other, 0)), x);
      if (i % 16 == 15) end_piece(scores);
    });
  }

  const Params& params_;
  const Problem& problem_;
  Shared<T>& shared_;
  Seat seat_;
};

}  // namespace regard::hopper
