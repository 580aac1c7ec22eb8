// The second-order pass, for either own side. It differentiates backward.cuh's sums along the tangents of q,
// k and v, for a fixed dout. With a `t` to mark a tangent:
//
//   tdq or tdk += tds · other qk + ds · tangent of other qk          tdv += tp · dout, where keys are owned
#pragma once

#include "backends/hopper/math.cuh"
#include "backends/hopper/tangents/consumer.cuh"

namespace regard::hopper::tangents {

template <class Element, Kernel K>
class SecondItem {
 public:
  REGARD_SM90 explicit SecondItem(Walker<Element, K>& walker)
      : walker_(walker), problem_(walker.params.base.problem) {
    if constexpr (K.owns_queries()) unrolled<2>([&](int half) { rows_[half] = load_terms(half); });
    dqk_.clear();
    dv_.clear();
  }

  REGARD_SM90 void step() {
    Shared<K>& shared = walker_.shared;
    const uint32_t n = walker_.number();
    Tile x;
    Tile tx;
    Tile dp;
    Tile tdp;
    shared.vo_ring.wait(n);
    const auto start_vo_products = [&] {
      walker_.start(dp, own_vo, shared.other_vo[n][primal]);
      walker_.start(tdp, K.owns_queries() ? own_vo : own_vo + tangent,
                    shared.other_vo[n][K.owns_queries() ? tangent : primal]);
    };
    walker_.score(start_vo_products, x, tx, dp, tdp);
    if constexpr (K.owns_queries()) shared.vo_ring.release(n);

    PackedTile ds;
    PackedTile tds;
    PackedTile tweights;
    dqk_.pin();
    unrolled<Tile::slices>([&](int slice) {
      x.each_in(slice, [&](float& score, int i) { differentiate(terms_of(i), score, tx[i], dp[i], tdp[i]); });
      ds.pack(dp, slice);
      tds.pack(tdp, slice);
      if constexpr (!K.owns_queries()) tweights.pack(x, slice);
      fence_products();
      walker_.add(dqk_, tds, shared.other_qk[n][primal], slice);
      walker_.add(dqk_, ds, shared.other_qk[n][tangent], slice);
      if constexpr (!K.owns_queries()) walker_.add(dv_, tweights, shared.other_vo[n][primal], slice);
      if constexpr (K.tiling().has(paced)) keep_order();
    });
    commit_products();
    wait_for_products<0>(dqk_, ds, tds);
    shared.qk_ring.release(n);
    if constexpr (!K.owns_queries()) {
      pin_all(dv_, tweights);
      shared.vo_ring.release(n);
    }
  }

  REGARD_SM90 void finish() const {
    const Gradients& gradients = walker_.params.base.gradients;
    walker_.store(dqk_, {problem_.scale, problem_.scale}, K.owns_queries() ? gradients.dq : gradients.dk,
                  problem_.dim);
    if constexpr (!K.owns_queries()) walker_.store(dv_, {1, 1}, gradients.dv, problem_.dim_v);
  }

 private:
  using Tile = Fragment<K.columns>;
  using PackedTile = typename Walker<Element, K>::PackedTile;
  static constexpr int own_vo = 2;

  struct Terms {
    gpu::QueryTerms moved;  // the statistics and tlse; its `delta` is the tangent of delta
    float delta = 0;
  };

  REGARD_SM90 Terms load_terms(int half) const {
    const int token = walker_.consumer.row(half);
    if (token >= walker_.step().own.count) return {};
    const auto load = [&](const View& terms) {
      return *reinterpret_cast<const gpu::QueryTerms*>(terms.at<float>(walker_.offset_in(terms, token)));
    };
    return {load(walker_.params.tangent_terms), load(walker_.params.terms).delta};
  }

  REGARD_SM90 Terms terms_of(int i) const {
    if constexpr (K.owns_queries()) {
      return rows_[half_of(i)];
    } else {
      const auto& terms = walker_.shared.terms[walker_.number()];
      return {terms[tangent][lane_column_ + column_of(i)], terms[primal][lane_column_ + column_of(i)].delta};
    }
  }

  // For one score: x becomes the weight's tangent, dp becomes ds, and tdp becomes the tangent of ds.
  REGARD_SM90 void differentiate(Terms terms, float& x, float tx, float& dp, float& tdp) const {
    const float weight = terms.moved.template weight_of<cuda::Arch>(__fmul_rn(x, problem_.scale));
    const float centred = fmaf(tx, problem_.scale, -terms.moved.tlse);
    dp -= terms.delta;
    tdp = weight * fmaf(centred, dp, tdp - terms.moved.delta);
    dp *= weight;
    x = weight * centred;
  }

  Walker<Element, K>& walker_;
  const Problem& problem_;
  int lane_column_ = lane_column();
  Terms rows_[2];
  Fragment<K.dim> dqk_;  // the tangent of dq or dk
  Fragment<K.dim> dv_;
};

}  // namespace regard::hopper::tangents
