// A consumer warpgroup of the backward pass. One body serves every job, since the two sides are symmetric:
//
//   scores = own qk · other qk         dp = own vo · other vo
//   p = exp(scores - lse)              ds = p * (dp - delta)
//   dq or dk += ds · other qk          dv += p · dout, where keys are owned
//
// Own tokens run along the rows, so a kernel that owns keys works on the transposes of p and ds. Either way,
// both are already in registers in the layout that wgmma wants of a left operand. derivative.cuh has the
// elementwise arithmetic, and fused_dq.cuh the fifth product of a fused kernel.
#pragma once

#include "backends/hopper/bias_gradient.cuh"
#include "backends/hopper/cursor.cuh"
#include "backends/hopper/derivative.cuh"
#include "backends/hopper/fused_dq.cuh"
#include "backends/hopper/gradient_store.cuh"
#include "backends/hopper/line_gradients.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class Backward {
 public:
  REGARD_SM90 Backward(const Params& params, Shared<T>& shared, Consumer consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        cursor_(shared),
        derivative_(params, shared, consumer),
        dq_(shared, consumer),
        ping_pong_(consumer.group),
        own_(consumer.group) {}

  REGARD_SM90 void run() {
    for (; !cursor_.flags().stop(); cursor_.advance(), own_ += T.groups) {
      derivative_.begin_item(cursor_.number(), own_);
      dqk_.clear();
      dv_.clear();
      for (;; cursor_.advance()) {
        // A fused kernel's warpgroups never sit out: each owes a piece of dq, even if its keys are hidden.
        if (T.fused() || cursor_.flags().visible(consumer_.group)) {
          step(cursor_.number(), cursor_.flags());
        } else {
          sit_out(cursor_.number(), cursor_.flags());
        }
        if (cursor_.flags().last()) break;
      }
      finish(cursor_.number());
      shared_.step_ring.release(cursor_.number());
    }
  }

 private:
  using Tile = Fragment<T.columns>;
  using PackedTile = PackedFragment<Element, T.columns>;

  REGARD_SM90 void step(uint32_t n, StepFlags flags) {
    Tile scores;
    Tile dp;
    cursor_.await_qk_tile();
    derivative_.begin_step(n);
    if constexpr (T.vo_stages > 1) shared_.vo_ring.wait(n);
    ping_pong_.take();
    start_dot_products<Element>(scores, shared_.own_qk[own_], shared_.other_qk[n],
                                [&] { derivative_.fold_into_scores(scores); });
    if constexpr (T.vo_stages == 1) shared_.vo_ring.wait(n);  // a single buffer is refilled late
    start_dot_products<Element>(dp, shared_.own_vo[own_], shared_.other_vo[n],
                                [&] { derivative_.fold_into_dp(dp); });
    ping_pong_.hand_on();
    if constexpr (T.fused()) dq_.await_ds(n - 1);
    derivative_.prepare(scores, dp, n, flags.masked(consumer_.group) || !flags.visible(consumer_.group));
    if (T.makes_dv() && derivative_.extras().has(Extras::dropout)) {
      accumulate<true>(scores, dp, n, flags);
    } else {
      accumulate<false>(scores, dp, n, flags);
    }
  }

  // For a step that this warpgroup's rows do not see. It must still wait for and free every buffer.
  REGARD_SM90 void sit_out(uint32_t n, StepFlags flags) {
    cursor_.await_qk_tile();
    shared_.vo_ring.wait(n);
    derivative_.skip(n);
    release_early(n, flags);
    release_late(n);
    ping_pong_.take();
    ping_pong_.hand_on();
    cursor_.look_ahead();
  }

  // Makes p and ds, and runs the gradients' products. Each slice of 16 columns enters those as soon as it is
  // ready, so that they overlap the next slice's exponentials.
  template <bool Dropping>
  REGARD_SM90 void accumulate(Tile& scores, Tile& dp, uint32_t n, StepFlags flags) {
    PackedTile weights;
    PackedTile ds;
    derivative_.weigh(scores, 0);
    keep_order();
    derivative_.await_dp(dp, n);
    release_early(n, flags);
    unrolled<Tile::slices>([&](int slice) {
      derivative_.differentiate(scores, dp, slice);
      if constexpr (Dropping) derivative_.drop(scores, slice);
      if constexpr (T.makes_dv()) weights.pack(scores, slice);
      ds.pack(dp, slice);
      fence_products();
      if constexpr (T.makes_dv())
        start_slice(dv_, weights, shared_.other_vo[n].template operand<Depth::rows>(), slice);
      start_slice(dqk_, ds, shared_.other_qk[n].template operand<Depth::rows>(), slice);
      if constexpr (T.fused()) dq_.write_ds(n, ds, slice);
      if (slice + 1 == Tile::slices) return;
      derivative_.weigh(scores, slice + 1);
      if constexpr (T.has(paced)) keep_order();
    });
    commit_products();

    typename FusedDq<Element, T>::Piece dq;
    if constexpr (T.fused()) dq_.start(dq, n - 1, own_);
    if (T.job == Job::dq && derivative_.extras().has(Extras::bias_gradient)) {
      BiasGradientWriter<Element, T.columns>(params_, shared_.steps[n], consumer_).write(dp);
    }
    cursor_.look_ahead();
    wait_for_products<T.fused() ? 1 : 0>();
    if constexpr (T.makes_dv()) pin_all(dv_, weights);
    pin_all(dqk_, ds);
    release_late(n);
    if constexpr (T.fused()) dq_.end_step(dq, n, flags.first());
    if (derivative_.extras().has(Extras::line_gradients))
      add_line_gradients<Element, T>(params_, shared_.steps[n], consumer_, derivative_.extras(), ds);
  }

  // Frees the tiles that only the products for the scores and dp read.
  REGARD_SM90 void release_early(uint32_t n, StepFlags flags) {
    if constexpr (!T.makes_dv()) shared_.vo_ring.release(n);
    if (!T.fused() && !T.stages_results() && flags.last()) shared_.own_ring.release(own_);
  }

  REGARD_SM90 void release_late(uint32_t n) {
    if constexpr (T.makes_dv()) shared_.vo_ring.release(n);
    shared_.qk_ring.release(n);
  }

  REGARD_SM90 void finish(uint32_t n) {
    const GradientStore<Element, T> store(params_, shared_.steps[n], consumer_);
    if constexpr (T.fused()) dq_.end_item(n, own_);
    if constexpr (T.makes_dv()) store.dv(dv_, shared_.own_vo[own_]);
    store.dqk(dqk_, shared_.own_qk[own_]);
    if constexpr (T.stages_results()) shared_.own_ring.release(own_);
  }

  const Params& params_;
  Shared<T>& shared_;
  Consumer consumer_;
  StepCursor<T> cursor_;
  Derivative<Element, T> derivative_;
  FusedDq<Element, T> dq_;
  PingPong<T.groups, T.has(ping_pong)> ping_pong_;
  uint32_t own_;         // this group's current use of the own ring
  Fragment<T.dim> dqk_;  // dq or dk
  Fragment<T.dim_v> dv_;
};

}  // namespace regard::hopper
