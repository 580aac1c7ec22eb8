// Forward: a block owns queries, and walks over their keys with an online softmax.
#pragma once

#include "backends/tile/block.hpp"
#include "backends/tile/softmax.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Forward {
 public:
  REGARD_DEVICE Forward(const Params& params, int64_t block)
      : block_(params, assignment_of<config>(params, block)),
        softmax_(config.general() ? 1 : params.problem.scale,
                 /*exact=*/config.type == DType::float32 || params.max_scores.given()) {}

  REGARD_DEVICE void run() {
    if (block_.empty()) return;
    if (block_.drops()) dropout_key_ = block_.problem().dropout.key();
    if constexpr (config.pieced()) {
      walk_in_pieces();
    } else {
      walk();
    }
    block_.arrive();
    write_results();
  }

 private:
  using Scores = typename Block<Arch, config>::Scores;
  using Weights = typename Block<Arch, config>::Weights;
  using Softmax = RunningSoftmax<Arch, config.wave_rows()>;

  // Keys and values have one buffer each, and one is fetched while the other is multiplied.
  REGARD_DEVICE void walk() {
    block_.fetch_own_qk();
    block_.survey();
    Step step = block_.first_step();
    auto keys = block_.fetch_other_qk(step);
    REGARD_NO_UNROLL
    while (step.exists) {
      const Step next = block_.step_after(step);
      block_.arrive(keys);
      const auto values = block_.fetch_other_vo(step);
      Scores scores = block_.qk_products();
      block_.arrive(values);
      keys = block_.fetch_other_qk(next);
      weigh(scores, step).add_to(out_, block_.other_vo());
      step = next;
    }
  }

  REGARD_DEVICE void walk_in_pieces() {
    block_.survey();
    REGARD_NO_UNROLL
    for (Step step = block_.first_step(); step.exists; step = block_.step_after(step)) {
      block_.fetch_other_vo(step).finish();
      Scores scores = block_.pieced_qk_products(step);
      weigh(scores, step).add_to(out_, block_.other_vo());
      Arch::barrier();
    }
  }

  // Turns a step's dot products into the weights of its values, with every option applied.
  REGARD_DEVICE Weights weigh(Scores& scores, Step step) {
    if (const View& k_descale = block_.problem().k_descale; config.general() && k_descale.given())
      scores.for_each([factor = descale(k_descale)](float& x, int, int) { x *= factor; });
    Scorer<Arch, config>(block_, step).score(scores);
    softmax_.template weigh<!config.general() && config.type != DType::float32>(scores, out_);
    if (block_.drops()) {
      KeepBits<Arch, config> keep;
      keep.draw(block_, step, dropout_key_);
      keep.apply(scores);
    }
    return Weights(scores);
  }

  REGARD_DEVICE float descale(const View& view) const {
    return descale_of(view, block_.batch(), block_.query_head({}) / block_.problem().group);
  }

  REGARD_DEVICE void write_results() {
    const Params& params = block_.params();
    FinishedRow<float> rows[Scores::lane_rows];
    REGARD_UNROLL
    for (int r = 0; r < Scores::lane_rows; ++r) rows[r] = softmax_.finish(r, block_.sink_of(r));
    const float factor =
        config.general() ? params.problem.dropout.keep_scale * descale(params.problem.v_descale) : 1;
    out_.for_each([&](float& x, int r, int) { x *= rows[r].factor * factor; });
    block_.write_vo(out_);
    block_.write_rows(params.lse, [&](float* to, int r) { Arch::store(to, rows[r].lse); });
    block_.write_rows(params.max_scores, [&](float* to, int r) { Arch::store(to, rows[r].max_score); });
    block_.write_rows(params.stats, [&](float* to, int r) {
      Arch::store(to, rows[r].stats.max);
      Arch::store(to + params.stats.column_stride, rows[r].stats.sum);
    });
  }

  Block<Arch, config> block_;
  Softmax softmax_;
  Tile<Arch, config.wave_rows(), config.dim_v> out_{};
  PhiloxKey dropout_key_;
};

}  // namespace regard::tile
