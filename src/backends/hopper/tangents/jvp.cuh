// Forward mode: out and its tangent, in one pass over the keys. Beside the online softmax's maximum and sum,
// each row keeps the weighted mean of its tangent scores tx, which ends as the tangent of lse:
//
//   out += p·v          tout += p·tv + (p * (tx - mean))·v
//
// Whenever the mean moves, tout is corrected by that change times out.
#pragma once

#include "backends/hopper/math.cuh"
#include "backends/hopper/row_results.cuh"
#include "backends/hopper/tangents/consumer.cuh"
#include "semantics/tangents.hpp"

namespace regard::hopper::tangents {

template <class Element, Kernel K>
class JvpItem {
 public:
  REGARD_SM90 explicit JvpItem(Walker<Element, K>& walker)
      : walker_(walker), problem_(walker.params.base.problem) {
    out_.clear();
    tout_.clear();
  }

  REGARD_SM90 void step() {
    Shared<K>& shared = walker_.shared;
    const uint32_t n = walker_.number();
    Tile x;
    Tile tx;
    walker_.score(NothingMore{}, x, tx);
    shared.qk_ring.release(n);
    weigh(x, tx);

    typename Walker<Element, K>::PackedTile weights;
    typename Walker<Element, K>::PackedTile tweights;
    shared.vo_ring.wait(n);
    pin_all(out_, tout_);
    unrolled<Tile::slices>([&](int slice) {
      tx.each_in(slice,
                 [&](float& t, int i) { t = x[i] * fmaf(t, problem_.scale, -rows_[half_of(i)].mean); });
      weights.pack(x, slice);
      tweights.pack(tx, slice);
      fence_products();
      walker_.add(out_, weights, shared.other_vo[n][primal], slice);
      walker_.add(tout_, weights, shared.other_vo[n][tangent], slice);
      walker_.add(tout_, tweights, shared.other_vo[n][primal], slice);
    });
    commit_products();
    wait_for_products<0>(out_, tout_, weights, tweights);
    shared.vo_ring.release(n);
  }

  // The sink joins as one more key, whose value is 0.
  REGARD_SM90 void finish() {
    const TangentParams& params = walker_.params;
    const Step& step = walker_.step();
    const auto of_head = [&](const View& view, float otherwise) {
      return view.given() ? view.load(view.offset(0, step.head)) : otherwise;
    };
    const float sink = of_head(problem_.sinks, -infinity);
    const float tsink = of_head(params.tsinks, 0);
    float scale[2];
    float drift[2];
    unrolled<2>([&](int half) {
      const auto [max, sum, mean] = rows_[half];
      const auto row =
          finish_row<FastMath>({sum == 0 ? -infinity : __fmul_rn(max, problem_.scale), sum}, sink);
      const float sink_weight =
          sink == -infinity ? 0 : __fdividef(FastMath::exp(sink - row.stats.max), row.stats.sum);
      scale[half] = row.factor;
      drift[half] = sink_weight * (tsink - mean);
      const int token = walker_.consumer.row(half);
      if (lane() % 4 != 0 || token >= step.own.count) return;
      *params.tlse.at<float>(walker_.offset_in(params.tlse, token)) = mean + drift[half];
      store_row_results(params.base.outputs, row, step.batch, step.head, step.own.row + token);
    });
    tout_.each([&](float& x, int i) { x = fmaf(out_[i], -drift[half_of(i)], x); });
    walker_.store(tout_, scale, params.tout, problem_.dim_v);
    walker_.store(out_, scale, params.base.outputs.out, problem_.dim_v);
  }

 private:
  using Tile = Fragment<K.columns>;

  // Turns x into weights, and corrects out and tout for the new maximum and mean. Unlike forward it tracks
  // the exact maximum. No weight then exceeds 1, which leaves float16's whole range for the weights'
  // tangents.
  REGARD_SM90 void weigh(Tile& x, const Tile& tx) {
    const float to_exponent = problem_.scale * log2_e;
    float max[2] = {rows_[0].max, rows_[1].max};
    x.each([&](float score, int i) { max[half_of(i)] = fmaxf(max[half_of(i)], score); });
    float shrink[2];
    unrolled<2>([&](int half) {
      max[half] = row_max(max[half]);
      shrink[half] = fast_exp2((rows_[half].max - max[half]) * to_exponent);
      rows_[half].max = max[half];
    });

    float sum[2] = {};
    float moment[2] = {};
    x.each([&](float& weight, int i) {
      weight = fast_exp2((weight - max[half_of(i)]) * to_exponent);
      sum[half_of(i)] += weight;
      moment[half_of(i)] = fmaf(weight, tx[i], moment[half_of(i)]);
    });
    float drift[2];
    unrolled<2>([&](int half) {
      drift[half] = rows_[half].add(shrink[half], row_sum(sum[half]), row_sum(moment[half]) * problem_.scale);
    });
    if (any_lane(shrink[0] != 1 || shrink[1] != 1)) {
      keep_branch(walker_.number());
      out_.each([&](float& out, int i) {
        out *= shrink[half_of(i)];
        tout_[i] *= shrink[half_of(i)];
      });
    }
    tout_.each([&](float& t, int i) { t = fmaf(out_[i], -drift[half_of(i)], t); });
  }

  Walker<Element, K>& walker_;
  const Problem& problem_;
  RunningMean rows_[2];  // their maxima are of the unscaled scores
  Fragment<K.dim> out_, tout_;
};

}  // namespace regard::hopper::tangents
