// A consumer warpgroup of the forward pass: FlashAttention's inner loop, for 64 rows of queries. A step is
//
//   score        s = q·k, with both operands in shared memory
//   change       the cap, bias, ALiBi and masking; then the online softmax rescales `out` if it must
//   accumulate   p = exp2(s * scale - max), and out += p·v with p in registers
//
// p is made 16 columns at a time. Each such *slice* enters p·v as soon as it is ready, so the exponentials of
// one slice overlap the product of the one before.
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/hopper/cursor.cuh"
#include "backends/hopper/dropout.cuh"
#include "backends/hopper/hiding.cuh"
#include "backends/hopper/item_results.cuh"
#include "backends/hopper/score_function.cuh"
#include "backends/hopper/scores.cuh"
#include "backends/hopper/softmax.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class Forward {
 public:
  REGARD_SM90 Forward(const Params& params, Shared<T>& shared, Consumer consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        cursor_(shared),
        changes_(params, shared, consumer),
        ping_pong_(consumer.group),
        extras_(extras_of<T>(params)),
        own_(consumer.group) {}

  REGARD_SM90 void run() {
    for (; !cursor_.flags().stop(); cursor_.advance(), own_ += T.groups) {
      begin_item();
      FunctionOf<T> function(params_, shared_.steps[cursor_.number()], consumer_);
      for (;; cursor_.advance()) {
        if (!cursor_.flags().visible(consumer_.group)) {
          sit_out(cursor_.number(), cursor_.flags());
        } else {
          attend(function);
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
    if constexpr (descales_by_unit<T>) unit_ = shared_.steps[cursor_.number()].unit;
    shared_.own_ring.wait(own_);
  }

  // Runs one step or, in an `overlapped` kernel, a run of visible steps in which each q·k starts before the
  // previous p·v has ended. No product may be running where two branches rejoin, or ptxas serialises all
  // products.
  REGARD_SM90 void attend(FunctionOf<T>& function) {
    const bool dropping = extras_.has(Extras::dropout);
    Scores scores;
    KeptBits<T> kept;
    score<false>(scores, kept, function);
    for (;;) {
      change(scores, cursor_.number(), cursor_.flags());
      const bool goes_on = !cursor_.flags().last() && cursor_.next_flags().visible(consumer_.group);
      if (!T.has(overlapped) || dropping || !goes_on) break;
      accumulate<false, /*Overlapped=*/true>(scores, kept, cursor_.number());
      cursor_.advance();
      score<true>(scores, kept, function);
    }
    if (T.has(overlapped)) keep_order();
    if (dropping) {
      accumulate<true>(scores, kept, cursor_.number());
      wait_for_products<0>(out_);
    } else {
      accumulate<false>(scores, kept, cursor_.number());
      wait_for_products<0>(out_);
    }
    shared_.vo_ring.release(cursor_.number());
  }

  // Computes the step's scores. If `Overlapping`, it also waits for the previous p·v and frees that v tile.
  template <bool Overlapping>
  REGARD_SM90 void score(Scores& scores, KeptBits<T>& kept, FunctionOf<T>& function) {
    const uint32_t n = cursor_.number();
    cursor_.await_qk_tile();
    if constexpr (T.has(ping_pong) && !(Overlapping && T.has(ping_pong_pv))) ping_pong_.take();
    start_dot_products<Element>(scores, shared_.own_qk[own_], shared_.other_qk[n]);
    if constexpr (T.has(ping_pong)) ping_pong_.hand_on();
    if constexpr (Overlapping) {
      wait_for_products<1>();
      shared_.vo_ring.release(n - 1);
    }
    if (Overlapping || !cursor_.flags().first()) shared_.step_ring.release(n - 1);
    cursor_.read_next_flags();
    if (!Overlapping && extras_.has(Extras::dropout)) draw(kept);
    values_landed_ = T.has_spare_registers() && shared_.vo_ring.ready(n);
    function.begin_step(shared_.steps[n]);
    wait_for_products<0>(scores, out_);
    release_qk_tiles(n, cursor_.flags());
    if constexpr (T.has_function()) function.apply(scores);
  }

  REGARD_SM90 void draw(KeptBits<T>& kept) const {
    kept.draw(params_.problem.dropout, shared_.dropout_key, shared_.steps[cursor_.number()], consumer_,
              extras_);
  }

  REGARD_SM90 void change(Scores& scores, uint32_t n, StepFlags flags) {
    if (extras_.has(~(Extras::dropout | Extras::dropout_off_grid))) {
      if (extras_.has(Extras::k_descale)) [[unlikely]] {
        multiply(scores, descale_in(params_.problem.k_descale, shared_.steps[n]));
      }
      changes_.cap(scores, extras_);
      changes_.add_terms(scores, n, extras_);
    }
    if (flags.masked(consumer_.group)) [[unlikely]] {
      // Apply a descale that the scheduler could not fold into the unit.
      if (descales_by_unit<T> && params_.problem.k_descale.given() && unit_ == params_.units.last)
        multiply(scores, descale_in(params_.problem.k_descale, shared_.steps[n]));
      Hiding<T>(params_, shared_.steps[n], consumer_).apply(scores);
    }
    softmax_.admit(scores, unit(), wants_max(), out_, flags.first());
  }

  REGARD_SM90 void multiply(Scores& scores, float factor) const {
    keep_branch(cursor_.number());
    scores.each([&](float& x, int) { x *= factor; });
  }

  // For a step that this warpgroup's rows do not see. It must still wait for and free every buffer.
  REGARD_SM90 void sit_out(uint32_t n, StepFlags flags) {
    cursor_.await_qk_tile();
    shared_.vo_ring.wait(n);
    release_qk_tiles(n, flags);
    shared_.vo_ring.release(n);
    changes_.skip(n, extras_);
    if (!flags.first()) shared_.step_ring.release(n - 1);
    ping_pong_.take();
    ping_pong_.hand_on();
    cursor_.read_next_flags();
    cursor_.look_for_next_tile();
  }

  REGARD_SM90 void release_qk_tiles(uint32_t n, StepFlags flags) {
    shared_.qk_ring.release(n);
    if (!T.stages_results() && flags.last()) shared_.own_ring.release(own_);
  }

  // Turns the scores into weights and starts out += p·v. The caller waits for the product or, if
  // `Overlapped`, starts the next q·k.
  template <bool Dropping, bool Overlapped = false>
  REGARD_SM90 void accumulate(Scores& scores, const KeptBits<T>& kept, uint32_t n) {
    if (!values_landed_) [[unlikely]] {
      shared_.vo_ring.wait(n);
    }

    // With `ping_pong` too, the turn that is taken here is the next step's, and `score` hands it on.
    constexpr bool takes_turn = T.has(ping_pong_pv) && (Overlapped || !T.has(ping_pong));
    constexpr bool hands_on = takes_turn && !T.has(ping_pong);
    PackedFragment<Element, T.columns> weights;
    const auto values = shared_.other_vo[n].template operand<Depth::rows>();
    out_.pin();
    // A software pipeline with three slices in flight, so that no instruction waits for the one before it.
    unrolled<Scores::slices + 2>([&](int beat) {
      if (const int slice = beat - 2; slice >= 0) {
        softmax_.add(scores, slice);
        if constexpr (Dropping) kept.zero_dropped(scores, slice);
        weights.pack(scores, slice);
        if (takes_turn && slice == 0) ping_pong_.take();
        fence_products();
        start_slice(out_, weights, values, slice);
        if (hands_on && slice == Scores::slices - 2) ping_pong_.hand_on();
      }
      if (beat >= 1 && beat <= Scores::slices) softmax_.make_weights(scores, beat - 1);
      if (beat < Scores::slices) softmax_.make_exponents(scores, beat, unit());
      if (T.has(paced) && beat >= 1 && beat < Scores::slices) keep_order();
    });
    commit_products();
    cursor_.look_for_next_tile();
  }

  REGARD_SM90 float unit() const { return descales_by_unit<T> ? unit_ : params_.units.last; }
  REGARD_SM90 bool wants_max() const { return params_.outputs.max_scores.given(); }

  REGARD_SM90 static float descale_in(const View& descale, const Step& step) {
    return descale_of(descale, step.batch, step.kv_head);
  }

  // The epilogue: normalises `out` and stores it. No product hides its time, and each branch taken stalls on
  // instruction fetch, so the common case runs straight through.
  REGARD_SM90 void finish(const Step& step) {
    const Problem& problem = params_.problem;
    const ItemResults<T> results(params_, step, consumer_);
    const float common = T.plain() ? 1 : problem.dropout.keep_scale;
    float scale[2] = {common, common};
    if (wants_max() || problem.v_descale.given()) [[unlikely]] {
      unrolled<2>([&](int half) {
        scale[half] *=
            descale_in(problem.v_descale, step) * (wants_max() ? softmax_.settle(half, unit()) : 1);
      });
    }
    const RowStats keys[2] = {softmax_.total(0), softmax_.total(1)};
    if (results.partial()) [[unlikely]] {
      if constexpr (T.stages_results()) shared_.own_ring.release(own_);
      return results.store_part(out_, scale, keys);
    }
    FinishedRow<float> rows[2];
    results.finish(keys, rows);
    unrolled<2>([&](int half) { scale[half] *= rows[half].factor; });
    if constexpr (T.stages_results()) {
      shared_.own_qk[own_].template write<Element>(consumer_.warp * warp_rows, out_, scale);
      shared_.own_ring.release(own_);
    } else {
      results.template store_out<Element>(out_, scale);
    }
    results.store_stats(rows);
  }

  const Params& params_;
  Shared<T>& shared_;
  Consumer consumer_;
  StepCursor<T> cursor_;
  ScoreChanges<Element, T> changes_;
  PingPong<T.groups, T.has(ping_pong) || T.has(ping_pong_pv)> ping_pong_;
  ExtrasOf<T> extras_;

  uint32_t own_;  // this group's current use of the own ring
  float unit_ = 0;
  bool values_landed_ = false;
  RunningSoftmax softmax_;

  Fragment<T.dim_v> out_;
};

}  // namespace regard::hopper
