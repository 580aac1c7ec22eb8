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
        own_(seat.group) {}

  REGARD_SM90 void run() {
    for (; !cursor_.flags().stop(); cursor_.advance(), own_ += T.groups) {
      begin_item();
      for (;; cursor_.advance()) {
        if (!cursor_.flags().visible(seat_.group)) {
          sit_out(cursor_.number(), cursor_.flags());
        } else {
          attend();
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

  // An `overlapped` kernel goes on through the item's next visible steps. The code is arranged so that no
  // running product crosses a branch that rejoins, which would make the assembler run them one at a time.
  REGARD_SM90 void attend() {
    const bool dropping = extras_.has(Extras::dropout);
    Scores scores;
    KeptBits<T> kept;
    score<false>(scores, kept);
    for (;;) {
      change(scores, cursor_.number(), cursor_.flags());
      const bool goes_on = !cursor_.flags().last() && cursor_.next_flags().visible(seat_.group);
      if (!T.has(overlapped) || dropping || !goes_on) break;
      accumulate<false>(scores, kept, cursor_.number());
      cursor_.advance();
      score<true>(scores, kept);
    }
    if (T.has(overlapped)) keep_order();
    if (dropping) {
      accumulate<true>(scores, kept, cursor_.number());
      wait_for_products<0>(out_);
    } else {
      accumulate<false>(scores, kept, cursor_.number());
      wait_for_products<0>(out_);
    }
    shared_.second_ring.release(cursor_.number());
  }

  template <bool Overlapping>
  REGARD_SM90 void score(Scores& scores, KeptBits<T>& kept) {
    const uint32_t n = cursor_.number();
    cursor_.await_first_tile();
    turns_.take();
    start_product<Element, T.dim>(scores, shared_.own_first[own_].template operand<Depth::columns>(),
                                  shared_.first[n].template operand<Depth::columns>());
    turns_.pass();
    if constexpr (Overlapping) {
      wait_for_products<1>();
      shared_.second_ring.release(n - 1);
    }
    if (Overlapping || !cursor_.flags().first()) shared_.step_ring.release(n - 1);
    cursor_.read_next_flags();
    if (!Overlapping && extras_.has(Extras::dropout)) draw(kept);
    values_landed_ = T.has_spare_registers() && shared_.second_ring.ready(n);
    wait_for_products<0>(scores, out_);
    release_first_tiles(n, cursor_.flags());
  }

  REGARD_SM90 void draw(KeptBits<T>& kept) const {
    kept.draw(params_.problem.dropout, shared_.dropout_key, shared_.steps[cursor_.number()], seat_, extras_);
  }

  REGARD_SM90 void change(Scores& scores, uint32_t n, StepFlags flags) {
    if (extras_.has(~Extras::dropout)) {
      changes_.cap(scores, extras_);
      changes_.add_terms(scores, n, extras_);
    }
    if (flags.masked(seat_.group)) [[unlikely]] {
      Hiding<T>(params_, shared_.steps[n], seat_).apply(scores);
    }
    softmax_.admit(scores, params_.unit, out_, flags.first());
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

  template <bool Dropping>
  REGARD_SM90 void accumulate(Scores& scores, const KeptBits<T>& kept, uint32_t n) {
    if (!values_landed_) [[unlikely]] {
      shared_.second_ring.wait(n);
    }

    PackedFragment<Element, T.columns> weights;
    const auto values = shared_.second[n].template operand<Depth::rows>();
    out_.pin();
    // Three slices are under way at once, so that no instruction waits for the one before.
    unrolled<Scores::slices + 2>([&](int beat) {
      if (const int slice = beat - 2; slice >= 0) {
        softmax_.add(scores, slice);
        if constexpr (Dropping) kept.zero_dropped(scores, slice);
        weights.pack(scores, slice);
        fence_products();
        start_slice(out_, weights, values, slice);
      }
      if (beat >= 1 && beat <= Scores::slices) softmax_.make_weights(scores, beat - 1);
      if (beat < Scores::slices) softmax_.make_exponents(scores, beat, params_.unit);
      if (T.has(paced) && beat >= 1 && beat < Scores::slices) keep_order();
    });
    commit_products();
    cursor_.look_for_next_tile();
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
  Turns<T.groups, T.has(turns)> turns_;
  Extras extras_;

  uint32_t own_;  // this group's current use of the own ring
  bool values_landed_ = false;
  RunningSoftmax softmax_;

  Fragment<T.dim_v> out_;
};

}  // namespace regard::hopper
