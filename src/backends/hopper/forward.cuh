// A consumer warpgroup of the forward pass.
//
// Each slice of weights goes into p·v as soon as it is made, so the exponentials run beside their own
// product.
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/hopper/cursor.cuh"
#include "backends/hopper/dropout.cuh"
#include "backends/hopper/hiding.cuh"
#include "backends/hopper/scores.cuh"
#include "backends/hopper/softmax.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class Forward {
 public:
  REGARD_SM90 Forward(const Params& params, Shared<T>& shared, Seat seat)
      : params_(params),
        shared_(shared),
        seat_(seat),
        cursor_(shared),
        changes_(params, shared, seat),
        turns_(seat.group),
        extras_(extras_of<T>(params)),
        own_(seat.group) {
    if (extras_.has(Extras::dropout)) key_ = params.problem.dropout.key();
  }

  REGARD_SM90 void run() {
    for (; !cursor_.flags().stop(); cursor_.advance(), own_ += T.groups) {
      begin_item();
      for (;; cursor_.advance()) {
        if (cursor_.flags().visible(seat_.group)) {
          step(cursor_.number(), cursor_.flags());
        } else {
          sit_out(cursor_.number(), cursor_.flags());
        }
        if (cursor_.flags().last()) break;
      }
      finish(shared_.steps[cursor_.number()]);
      shared_.step_ring.release(cursor_.number());
    }
  }

 private:
  using Scores = Fragment<T.columns>;

  REGARD_SM90 void begin_item() {
    softmax_ = {};
    out_.clear();
    shared_.own_ring.wait(own_);
  }

  REGARD_SM90 void step(uint32_t n, StepFlags flags) {
    Scores scores;
    KeptBits<T> kept;
    cursor_.await_first_tile();
    turns_.take();
    start_product<Element, T.dim>(scores, shared_.own_first[own_].template operand<Depth::columns>(),
                                  shared_.first[n].template operand<Depth::columns>());
    turns_.pass();
    if (!flags.first()) shared_.step_ring.release(n - 1);
    cursor_.read_next_flags();
    if (extras_.has(Extras::dropout))
      kept.draw(params_.problem.dropout, key_, shared_.steps[n], seat_, extras_);
    const bool values_landed = shared_.second_ring.ready(n);
    wait_for_products<0>(scores);
    release_first_tiles(n, flags);

    changes_.cap(scores, extras_);
    changes_.add_terms(scores, n, extras_);
    if (flags.masked(seat_.group)) Hiding<T>(params_, shared_.steps[n], seat_).apply(scores);
    softmax_.admit(scores, params_.unit, out_, flags.first());
    if (!values_landed) shared_.second_ring.wait(n);
    if (extras_.has(Extras::dropout)) {
      accumulate(scores, n, [&](int slice) { kept.zero_dropped(scores, slice); });
    } else {
      accumulate(scores, n, [](int) {});
    }
    shared_.second_ring.release(n);
  }

  REGARD_SM90 void sit_out(uint32_t n, StepFlags flags) {
    cursor_.await_first_tile();
    shared_.second_ring.wait(n);
    release_first_tiles(n, flags);
    shared_.second_ring.release(n);
    changes_.skip(n, extras_);
    if (!flags.first()) shared_.step_ring.release(n - 1);
    turns_.take();
    turns_.pass();
    cursor_.read_next_flags();
    cursor_.look_for_next_tile();
  }

  REGARD_SM90 void release_first_tiles(uint32_t n, StepFlags flags) {
    shared_.first_ring.release(n);
    if (!T.stages_results() && flags.last()) shared_.own_ring.release(own_);
  }

  template <class Drop>
  REGARD_SM90 void accumulate(Scores& scores, uint32_t n, Drop drop) {
    PackedFragment<Element, T.columns> weights;
    const auto values = shared_.second[n].template operand<Depth::rows>();
    out_.pin();
    // Three slices are under way at once, so that no instruction waits for the one before.
    unrolled<Scores::slices + 2>([&](int beat) {
      if (const int slice = beat - 2; slice >= 0) {
        softmax_.add(scores, slice);
        drop(slice);
        weights.pack(scores, slice);
        fence_products();
        start_slice(out_, weights, values, slice);
      }
      if (beat >= 1 && beat <= Scores::slices) softmax_.make_weights(scores, beat - 1);
      if (beat < Scores::slices) softmax_.make_exponents(scores, beat);
      if (T.paced && beat >= 1 && beat < Scores::slices) keep_order();
    });
    commit_products();
    cursor_.look_for_next_tile();
    wait_for_products<0>(out_, weights);
  }

  REGARD_SM90 void finish(const Step& step) {
    RowStats stats[2];
    float scale[2];
    unrolled<2>([&](int half) {
      stats[half] = softmax_.total(half);
      scale[half] = T.general() ? params_.problem.dropout.keep_scale : 1;
    });
    if (params_.problem.sinks.given()) {
      unrolled<2>([&](int half) { scale[half] *= add_sink(stats[half], step, seat_.row(half)); });
    }
    unrolled<2>([&](int half) {
      scale[half] = stats[half].sum == 0 ? 0 : scale[half] * fast_reciprocal(stats[half].sum);
    });
    if constexpr (T.stages_results()) {
      shared_.own_first[own_].template write<Element>(seat_.warp * warp_rows, out_, scale);

      shared_.own_ring.release(own_);
    } else {
      store_rows<Element>(out_, scale, params_.outputs.out, params_.problem.dim_v, step, seat_);
    }
    // Of a row's four lanes, two take one row each.
    const int half = lane() % 2;
    if (lane() % 4 < 2 && seat_.row(half) < step.own.count)
      store_stats(half == 0 ? stats[0] : stats[1], step, step.own.row + seat_.row(half));
  }

  // Returns what the weights must be multiplied by.
  REGARD_SM90 float add_sink(RowStats& stats, const Step& step, int row) const {
    const Problem& problem = params_.problem;
    const float sink = problem.sinks.load(problem.sinks.offset(step.batch, step.head));
    const bool padding =
        problem.segmented() &&
        segment_token(params_.own_segments, problem.queries, step.batch, step.own.begin + row).segment ==
            SegmentToken::padding;
    if (padding || sink == -infinity) return 1;
    const float max = fmaxf(stats.max, sink);
    const float factor = __expf(stats.max - max);
    stats = {max, stats.sum * factor + __expf(sink - max)};
    return factor;
  }

  REGARD_SM90 void store_stats(RowStats stats, const Step& step, int32_t row) const {
    const View& lse = params_.outputs.lse;
    const View& saved = params_.outputs.stats;
    if (lse.given()) *lse.at<float>(lse.offset(step.batch, step.head, row)) = stats.max + __logf(stats.sum);
    if (saved.given()) {
      float* pair = saved.at<float>(saved.offset(step.batch, step.head, row));
      pair[0] = stats.max == -infinity ? 0 : stats.max;
      pair[saved.column_stride] = stats.sum;
    }
  }

  const Params& params_;
  Shared<T>& shared_;
  Seat seat_;
  StepCursor<T> cursor_;
  ScoreChanges<Element, T> changes_;
  Turns<T.groups, T.turns> turns_;
  Extras extras_;
  PhiloxKey key_;
  uint32_t own_;  // this group's current use of the own ring
  RunningSoftmax softmax_;

  Fragment<T.dim_v> out_;
};

}  // namespace regard::hopper
