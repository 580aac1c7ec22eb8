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
    start_against(scores, shared_.own_qk[own_], shared_.other_qk[n],
                  [&] { derivative_.fold_into_scores(scores); });
    if constexpr (T.vo_stages == 1) shared_.vo_ring.wait(n);  // a single buffer is refilled late
    if constexpr (T.makes_ds())
      start_against(dp, shared_.own_vo[own_], shared_.other_vo[n], [&] { derivative_.fold_into_dp(dp); });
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
    look_ahead(n, flags);
  }

  template <int Dim, class More>
  REGARD_SM90 static void start_against(Tile& into, const SharedTile<group_rows, Dim>& own,
                                        const SharedTile<T.columns, Dim>& other, More more) {
    start_product<Element, Dim>(into, own.template operand<Depth::columns>(),
                                other.template operand<Depth::columns>(), more);
  }

  // Makes p and ds, and runs the gradients' products. Each slice of 16 columns enters those as soon as it is
  // ready, so that they overlap the next slice's exponentials.
  template <bool Dropping>
  REGARD_SM90 void accumulate(Tile& scores, Tile& dp, uint32_t n, StepFlags flags) {
    PackedTile weights;
    PackedTile ds;
    derivative_.weigh(scores, 0);
    keep_order();
    if constexpr (T.makes_ds()) derivative_.await_dp(dp, n);
    release_early(n, flags);
    unrolled<Tile::slices>([&](int slice) {
      if constexpr (T.makes_ds()) derivative_.differentiate(scores, dp, slice);
      if constexpr (Dropping) derivative_.drop(scores, slice);
      if constexpr (T.makes_dv()) weights.pack(scores, slice);
      if constexpr (T.makes_ds()) ds.pack(dp, slice);
      fence_products();
      if constexpr (T.makes_dv())
        start_slice(dv_, weights, shared_.other_vo[n].template operand<Depth::rows>(), slice);
      if constexpr (T.makes_ds())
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
    look_ahead(n, flags);
    wait_for_products<T.fused() ? 1 : 0>();
    if constexpr (T.makes_dv()) pin_all(dv_, weights);
    if constexpr (T.makes_ds()) pin_all(dqk_, ds);
    release_late(n);
    if constexpr (T.fused()) dq_.end_step(dq, n, flags.first());
    if (derivative_.extras().has(Extras::line_gradients))
      add_line_gradients<Element, T>(params_, shared_.steps[n], consumer_, derivative_.extras(), ds);
  }

  REGARD_SM90 void look_ahead(uint32_t n, StepFlags flags) {
    if (!flags.first()) shared_.step_ring.release(n - 1);
    cursor_.look_for_next_tile();
    cursor_.read_next_flags();
  }

  // Frees the tiles that only the products for the scores and dp read.
  REGARD_SM90 void release_early(uint32_t n, StepFlags flags) {
    if constexpr (!T.makes_dv()) shared_.vo_ring.release(n);
    if constexpr (!T.makes_ds() && T.has(folded)) shared_.qk_ring.release(n);
    if (!T.fused() && !T.stages_results() && flags.last()) shared_.own_ring.release(own_);
  }

  REGARD_SM90 void release_late(uint32_t n) {
    if constexpr (T.makes_dv()) shared_.vo_ring.release(n);
    if constexpr (T.makes_ds() || !T.has(folded)) shared_.qk_ring.release(n);
  }

  REGARD_SM90 void finish(uint32_t n) {
    const Problem& problem = params_.problem;
    const Gradients& gradients = params_.gradients;
    const Step& step = shared_.steps[n];
    const float dv_scale = T.general() ? problem.dropout.keep_scale : 1;
    if constexpr (T.fused()) dq_.end_item(n, own_);
    if constexpr (T.job == Job::dv) {
      store(dv_, dv_scale, gradients.dv, problem.dim_v, step, shared_.own_qk[own_]);
    } else {
      if constexpr (T.makes_dv())
        store(dv_, dv_scale, gradients.dv, problem.dim_v, step, shared_.own_vo[own_]);
      store(dqk_, problem.scale, T.owns_queries() ? gradients.dq : gradients.dk, problem.dim, step,
            shared_.own_qk[own_]);
    }
    if constexpr (T.stages_results()) shared_.own_ring.release(own_);
  }

  // Stores dq, dk or dv. `to` is float32 if the item has only part of a group, whose parts are summed later.
  template <int Dim, class Staging>
  REGARD_SM90 void store(const Fragment<Dim>& gradient, float scale, const View& to, int dim,
                         const Step& step, Staging& staging) const {
    if (!to.given()) return;
    const auto offset_of = [&](OwnRow row) {
      return to.offset(step.batch, step.head_set, step.own.row + row.token);
    };
    if (!T.owns_queries() && to.dtype == DType::float32) {
      store_rows<T>(params_, gradient, {scale, scale}, dim, step, consumer_,
                    [&](OwnRow row) { return to.at<float>(offset_of(row)); });
    } else if constexpr (T.stages_results()) {
      staging.template write<Element>(consumer_.warp * warp_rows, gradient, {scale, scale});
    } else {
      store_rows<T>(params_, gradient, {scale, scale}, dim, step, consumer_,
                    [&](OwnRow row) { return to.at<Element>(offset_of(row)); });
    }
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
