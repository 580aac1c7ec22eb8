// The consumers of a `paired` dkdv kernel, for head dims at which dk and dv do not both fit in one
// warpgroup's registers. Two warpgroups own the same 64 keys, and each runs two of the four products:
//
//   the first    scores = k · q     p = exp(scores - lse)     dv += p · dout
//   the second   dp = v · dout      ds = p * (dp - delta)     dk += ds · q
//
// p passes from the first to the second through shared memory, in float32. That puts the second half a step
// behind, so each one's arithmetic overlaps the other's product.
#pragma once

#include "backends/hopper/cursor.cuh"
#include "backends/hopper/derivative.cuh"
#include "backends/hopper/gradient_store.cuh"

namespace regard::hopper {

template <class Element, Tiling T, bool MakesDv>
class PairedBackward {
 public:
  static_assert(T.job == Job::dkdv && T.groups == 1 && T.family != Family::lean && !T.has(folded) &&
                !T.stages_results());

  REGARD_SM90 PairedBackward(const Params& params, Shared<T>& shared, int warp)
      : params_(params),
        shared_(shared),
        consumer_{0, warp},
        cursor_(shared),
        derivative_(params, shared, consumer_) {}

  // Neither warpgroup ever sits out. The one step of an item that sees nothing is simply masked.
  REGARD_SM90 void run() {
    for (; !cursor_.flags().stop(); cursor_.advance(), ++own_) {
      derivative_.begin_item(cursor_.number(), own_);
      sums_.clear();
      for (;; cursor_.advance()) {
        if constexpr (MakesDv) {
          step_for_dv(cursor_.number(), cursor_.flags());
        } else {
          step_for_dk(cursor_.number(), cursor_.flags());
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

  REGARD_SM90 void step_for_dv(uint32_t n, StepFlags flags) {
    Tile scores;
    Tile passed;  // the slope of the cap or the score function, and then that times p
    PackedTile weights;
    cursor_.await_qk_tile();
    start_dot_products<Element>(scores, shared_.own_qk[own_], shared_.other_qk[n]);
    derivative_.begin_step(n);
    shared_.vo_ring.wait(n);
    derivative_.prepare(scores, passed, n, flags.masked(0) || !flags.visible(0));
    if (flags.last()) shared_.own_ring.release(own_);
    shared_.weight_ring.acquire(n);
    const int thread = thread_in_group();
    unrolled<Tile::slices>([&](int slice) {
      derivative_.weigh(scores, slice);
      passed.each_in(slice, [&](float& x, int i) { x *= scores[i]; });
      shared_.weights[n].write(thread, passed, slice);
      if (slice + 1 == Tile::slices) shared_.weight_ring.full(n).arrive();
      if constexpr (T.general()) derivative_.drop(scores, slice);
      accumulate(weights, scores, shared_.other_vo[n], slice);
    });
    shared_.qk_ring.release(n);
    end_step(weights);
    shared_.vo_ring.release(n);
  }

  REGARD_SM90 void step_for_dk(uint32_t n, StepFlags flags) {
    Tile dp;
    PackedTile ds;
    shared_.vo_ring.wait(n);
    start_dot_products<Element>(dp, shared_.own_vo[own_], shared_.other_vo[n]);
    cursor_.await_qk_tile();
    derivative_.begin_step(n);
    derivative_.prepare_dp(dp, n);
    shared_.vo_ring.release(n);
    if (flags.last()) shared_.own_ring.release(own_);
    shared_.weight_ring.wait(n);
    const Tile weights = shared_.weights[n].read(thread_in_group());
    shared_.weight_ring.release(n);
    unrolled<Tile::slices>([&](int slice) {
      derivative_.differentiate(weights, dp, slice);
      accumulate(ds, dp, shared_.other_qk[n], slice);
    });
    end_step(ds);
    shared_.qk_ring.release(n);
  }

  REGARD_SM90 int thread_in_group() const { return consumer_.warp * warp_size + lane(); }

  // Starts one slice of sums += tile · other.
  template <class Other>
  REGARD_SM90 void accumulate(PackedTile& packed, const Tile& tile, const Other& other, int slice) {
    packed.pack(tile, slice);
    fence_products();
    start_slice(sums_, packed, other.template operand<Depth::rows>(), slice);
    if constexpr (T.has(paced)) keep_order();
  }

  REGARD_SM90 void end_step(PackedTile& packed) {
    commit_products();
    cursor_.look_ahead();
    wait_for_products<0>(sums_, packed);
  }

  REGARD_SM90 void finish(uint32_t n) {
    const GradientStore<Element, T> store(params_, shared_.steps[n], consumer_);
    if constexpr (MakesDv) {
      store.dv(sums_, shared_.own_vo[own_]);
    } else {
      store.dqk(sums_, shared_.own_qk[own_]);
    }
  }

  const Params& params_;
  Shared<T>& shared_;
  Consumer consumer_;
  StepCursor<T> cursor_;
  Derivative<Element, T> derivative_;
  uint32_t own_ = 0;  // the current use of the own ring
  Fragment<MakesDv ? T.dim_v : T.dim> sums_;
};

}  // namespace regard::hopper
