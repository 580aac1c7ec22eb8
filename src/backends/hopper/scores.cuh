// Applies the soft cap, the bias and ALiBi to a fragment of scores. semantics/scores.hpp has the arithmetic.
// This file brings each lane the bias and the distance that belong to each of its scores.
#pragma once

#include "backends/hopper/math.cuh"
#include "backends/hopper/shared.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class ScoreChanges {
 public:
  using Scores = Fragment<T.columns>;

  REGARD_SM90 ScoreChanges(const Params& params, Shared<T>& shared, Consumer consumer)
      : params_(params), problem_(params.problem), shared_(shared), consumer_(consumer) {}

  // Applies an extreme scale or the soft cap. Under a cap the scores become the tanh, in units of the cap.
  REGARD_SM90 void cap(Scores& scores, ExtrasOf<T> extras) const {
    if (!extras.has(Extras::cap | Extras::scale)) return;
    if (extras.has(Extras::precise_cap)) [[unlikely]] {
      scale_and_cap<PreciseMath>(problem_, Terms{*this, scores, 0, extras}, params_.units);
    } else {
      scale_and_cap<FastMath>(problem_, Terms{*this, scores, 0, extras}, params_.units);
    }
  }

  // Adds the bias and ALiBi. Each jump over the code of an absent term costs about 2% of a step. So the
  // commonest terms come first, and a single jump skips all the rest.
  REGARD_SM90 void add_terms(Scores& scores, uint32_t n, ExtrasOf<T> extras) const {
    constexpr uint32_t others =
        Extras::mapped_float_bias | Extras::strided_bias | Extras::alibi | Extras::alibi_in_segments;
    const auto add = [&](uint32_t terms) {
      add_bias_and_alibi<FastMath>(Terms{*this, scores, n, {extras.bits & terms}}, params_.units);
    };
    add(Extras::mapped_bias);
    if (!extras.has(Extras::bias_lines | others)) return;
    add(Extras::bias_lines);
    if (extras.has(others)) add(others);
  }

  // Replaces `add_terms` in a step that this warp sits out, where it must still free the bias's buffers.
  REGARD_SM90 void skip(uint32_t n, ExtrasOf<T> extras) const {
    const auto pass_over = [&](uint32_t use) {
      shared_.bias_ring.wait(use);
      shared_.bias_ring.release(use);
    };
    if (extras.has(Extras::mapped_bias | Extras::bias_lines)) pass_over(n);
    if (extras.has(Extras::mapped_float_bias)) unrolled<2>([&](int part) { pass_over(2 * n + part); });
  }

 private:
  // The scores as the `Tile` that semantics/scores.hpp works on.
  struct Terms {
    static constexpr bool defers_factors = true;
    const ScoreChanges& changes;
    Scores& scores;
    uint32_t n;
    ExtrasOf<T> extras;

    REGARD_SM90 bool has(Term term) const {
      if (term == Term::bias)
        return extras.has(Extras::mapped_bias | Extras::mapped_float_bias | Extras::strided_bias |
                          Extras::bias_lines);
      if (term == Term::alibi) return extras.has(Extras::alibi | Extras::alibi_in_segments);
      return extras.has(term == Term::cap ? Extras::cap : Extras::scale);
    }

    // In pieces, so that the multiplications of one overlap the tanh of the one before.
    template <class Change>
    REGARD_SM90 void each(Change change) const {
      scores.each([&](float& x, int i) {
        change(x, i);
        if (i % 8 == 7) end_piece(scores);
      });
    }

    template <class Change>
    REGARD_SM90 void each_with_bias(Change change) const {
      if (extras.has(Extras::mapped_bias)) changes.with_shared_bias(scores, n, change);
      if (extras.has(Extras::mapped_float_bias)) changes.with_shared_float_bias(scores, n, change);
      if (extras.has(Extras::bias_lines)) changes.with_lines(scores, n, extras, change);
      if (extras.has(Extras::strided_bias)) [[unlikely]] {
        if (changes.problem_.bias.dtype == DType::float32) {
          changes.template with_global_bias<float>(scores, changes.shared_.steps[n], change);
        } else {
          changes.template with_global_bias<uint16_t>(scores, changes.shared_.steps[n], change);
        }
      }
    }

    template <class Change>
    REGARD_SM90 void each_with_distance(Change change) const {
      if (extras.has(Extras::alibi)) changes.with_distances(scores, changes.shared_.steps[n], change);
      if (extras.has(Extras::alibi_in_segments)) [[unlikely]] {
        changes.with_distances_in_segments(scores, changes.shared_.steps[n], change);
      }
    }
  };

  // A scheduling fence. Without it, the compiler starts all of a tile's loads at once, and spills.
  REGARD_SM90 static void end_piece(Scores& scores) {
    scores.pin();
    keep_order();
  }

  template <class Change>
  REGARD_SM90 void with_shared_bias(Scores& scores, uint32_t n, Change change) const {
    if constexpr (T.bias_stages > 0) {
      shared_.bias_ring.wait(n);
      unrolled<T.columns / 16>([&](int block) {
        uint32_t pair[4];
        if constexpr (T.owns_queries()) {
          shared_.bias[n].read(consumer_.first_row(), 16 * block, pair);
        } else {
          shared_.bias[n].read_transposed(16 * block, consumer_.first_row(), pair);
        }
        unrolled<8>([&](int k) { change(scores[8 * block + k], unpack<Element>(pair[k / 2], k % 2)); });
      });
      shared_.bias_ring.release(n);
    }
  }

  template <class Change>
  REGARD_SM90 void with_shared_float_bias(Scores& scores, uint32_t n, Change change) const {
    if constexpr (T.bias_stages > 0) {
      constexpr int blocks = T.columns / 2 / 8;
      const uint32_t first_row = consumer_.row(0);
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
          change(scores[i], pair.x);
          change(scores[i + 1], pair.y);
          if (k % 8 == 7) end_piece(scores);
        });
        shared_.bias_ring.release(2 * n + part);
      });
    }
  }

  template <class Change>
  REGARD_SM90 void with_lines(Scores& scores, uint32_t n, ExtrasOf<T> extras, Change change) const {
    if constexpr (T.bias_buffers() > 0) {
      const BiasLines<T>& lines = shared_.bias_lines(n);
      shared_.bias_ring.wait(n);
      if (!extras.has(Extras::key_bias)) {
        lines.with_distances(scores, consumer_, change);
      } else {
        lines.with_keys(scores, consumer_, change);
        if (extras.has(Extras::relative_bias))
          lines.with_distances(scores, consumer_, [](float& x, float bias) { x += bias; });
      }
      shared_.bias_ring.release(n);
    }
  }

  template <class Stored, class Change>
  REGARD_SM90 void with_global_bias(Scores& scores, const Step& step, Change change) const {
    const View& bias = problem_.bias;
    const int64_t own_stride = T.owns_queries() ? bias.row_stride : bias.column_stride;
    const int64_t other_stride = T.owns_queries() ? bias.column_stride : bias.row_stride;
    unrolled<2>([&](int half) {
      const int row = consumer_.row(half);
      const int columns = (row < step.own.count ? step.other.count : 0) - lane_column();
      const Stored* next =
          bias.at<Stored>(bias.offset(step.batch, step.head) + (step.own.begin + row) * own_stride +
                          (step.other.begin + lane_column()) * other_stride);
      scores.each([&](float& x, int i) {
        if (half_of(i) != half) return;
        const Stored stored = column_of(i) < columns ? __ldg(next) : 0;
        next += i % 2 == 0 ? other_stride : 7 * other_stride;
        if constexpr (std::is_same_v<Stored, float>) {
          change(x, stored);
        } else {
          change(x, unpack<Element>(stored, 0));
        }
        if (i % 32 == 29 + 2 * half) end_piece(scores);
      });
    });
  }

  template <class Change>
  REGARD_SM90 void with_distances(Scores& scores, const Step& step, Change change) const {
    const float slope = step.slope;
    const float distance = step.diagonal + static_cast<float>(consumer_.row(0) - lane_column());
    scores.each([&](float& x, int i) {
      change(x, slope, fabsf(distance + static_cast<float>(8 * half_of(i) - column_of(i))));
    });
  }

  template <class Change>
  REGARD_SM90 void with_distances_in_segments(Scores& scores, const Step& step, Change change) const {
    const float slope = step.slope;
    const auto own = [&](int half) {
      return own_token<T>(params_, step.batch, step.own.begin + consumer_.row(half)).position;
    };
    const int32_t position[2] = {own(0), own(1)};
    const SegmentToken* others = &other_token<T>(params_, step.batch, step.other.begin) + lane_column();
    const int columns = step.other.count - lane_column();
    scores.each([&](float& x, int i) {
      const int32_t other = column_of(i) < columns ? __ldg(&others[column_of(i)].position) : 0;
      change(x, slope, static_cast<float>(__sad(position[half_of(i)], other, 0)));
      if (i % 16 == 15) end_piece(scores);
    });
  }

  const Params& params_;
  const Problem& problem_;
  Shared<T>& shared_;
  Consumer consumer_;
};

}  // namespace regard::hopper
