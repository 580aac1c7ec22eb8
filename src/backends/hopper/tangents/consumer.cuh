// The consumer warpgroup's loop over items and steps, and the products that all three passes share.
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/hopper/hiding.cuh"
#include "backends/hopper/tangents/buffers.cuh"

namespace regard::hopper::tangents {

template <class Element, Kernel K>
class Walker {
 public:
  static constexpr Tiling tiling = K.tiling();
  using Tile = Fragment<K.columns>;
  using PackedTile = PackedFragment<Element, K.columns>;

  REGARD_SM90 Walker(const TangentParams& params, Shared<K>& shared, Consumer consumer)
      : params(params),
        shared(shared),
        consumer(consumer),
        ping_pong_(consumer.group),
        own_(consumer.group) {}

  // Makes an `Item` for each work item. Its `step` runs each visible step, and must free the streamed tiles.
  template <class Item>
  REGARD_SM90 void run() {
    for (; !(flags_ = shared.await_step(n_)).stop(); shared.step_ring.release(n_++), own_ += K.groups) {
      Item item(*this);
      shared.own_ring.wait(own_);
      for (;; flags_ = shared.await_step(++n_)) {
        if (flags_.visible(consumer.group)) {
          item.step();
        } else {
          sit_out();
        }
        if (flags_.last()) break;
        shared.step_ring.release(n_);
      }
      item.finish();
    }
  }

  REGARD_SM90 uint32_t number() const { return n_; }
  REGARD_SM90 const Step& step() const { return shared.steps[n_]; }

  // Computes the scores x = q·k and their tangents tx = tq·k + q·tk, both unscaled. `more` starts the
  // products for `others`, which are dp and its tangent in the second pass. Where a key is hidden, x becomes
  // -inf and the rest become 0.
  template <class More, class... Others>
  REGARD_SM90 void score(More more, Tile& x, Tile& tx, Others&... others) {
    shared.qk_ring.wait(n_);
    // This is recomputed at each step, or the compiler hoists all the own tiles' descriptors and spills them.
    own_tiles_ = shared.own[uniform(consumer.group)].item;
    ping_pong_.take();
    more();
    auto& keys = shared.other_qk[n_];
    start(x, primal, keys[primal]);
    start_product<Element, K.dim>(tx, own_operand(tangent), by_columns(keys[primal]), [&] {
      unrolled<K.dim / 16>([&](int step) {
        Wgmma<K.columns>::template from_shared<Element, 0, 0>(tx, own_operand(primal).descriptor(step),
                                                              by_columns(keys[tangent]).descriptor(step), 1);
      });
    });
    ping_pong_.hand_on();
    wait_for_products<0>(x, tx, others...);
    if (flags_.last()) shared.own_ring.release(own_);
    if (flags_.masked(consumer.group)) [[unlikely]] {
      const Hiding<tiling> hiding(params.base, step(), consumer);
      hiding.apply(x);
      hiding.apply(tx, 0);
      (hiding.apply(others, 0), ...);
    }
  }

  // Starts the product of an own tile with `other`. `own` is that tile's index in `Shared::own`.
  REGARD_SM90 void start(Tile& into, int own, const SharedTile<K.columns, K.dim>& other) const {
    start_product<Element, K.dim>(into, own_operand(own), by_columns(other));
  }

  // sums += one slice of weights * other
  REGARD_SM90 static void add(Fragment<K.dim>& sums, PackedTile& weights,
                              const SharedTile<K.columns, K.dim>& other, int slice) {
    start_slice(sums, weights, other.template operand<Depth::rows>(), slice);
  }

  REGARD_SM90 void store(const Fragment<K.dim>& result, const float (&scale)[2], const View& to,
                         int dim) const {
    if (!to.given()) return;
    store_rows<tiling>(params.base, result, scale, dim, step(), consumer,
                       [&](OwnRow row) { return to.at<Element>(offset_in(to, row.token)); });
  }

  REGARD_SM90 int64_t offset_in(const View& view, int token) const {
    return view.offset(step().batch, step().head_set, step().own.row + token);
  }

  const TangentParams& params;
  Shared<K>& shared;
  const Consumer consumer;

 private:
  template <class AnyTile>
  REGARD_SM90 static auto by_columns(const AnyTile& tile) {
    return tile.template operand<Depth::columns>();
  }

  REGARD_SM90 auto own_operand(int place) const { return by_columns(own_tiles_[place]); }

  REGARD_SM90 void sit_out() {
    shared.qk_ring.wait(n_);
    shared.qk_ring.release(n_);
    shared.vo_ring.wait(n_);
    shared.vo_ring.release(n_);
    if (flags_.last()) shared.own_ring.release(own_);
    ping_pong_.take();
    ping_pong_.hand_on();
  }

  PingPong<K.groups, tiling.has(ping_pong)> ping_pong_;
  uint32_t own_;  // this group's current use of the own ring
  const SharedTile<group_rows, K.dim>* own_tiles_ = nullptr;
  uint32_t n_ = 0;
  StepFlags flags_{};
};

}  // namespace regard::hopper::tangents
