// Forward: a block owns queries, and walks over their keys with a running softmax.
#pragma once

#include "backends/tile/block.hpp"
#include "backends/tile/softmax.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Forward {
 public:
  REGARD_DEVICE Forward(const Params& params, int64_t block)
      : block_(params, assignment_of<config>(params, block)),
        softmax_(config.general() ? 1 : params.problem.scale) {}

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

  REGARD_DEVICE Weights weigh(Scores& scores, Step step) {
    Scorer<Arch, config>(block_, step).score(scores);
    softmax_.template weigh<!config.general() && config.type != DType::float32>(scores, out_);
    if (block_.drops()) {
      KeepBits<Arch, config> keep;
      keep.draw(block_, step, dropout_key_);
      keep.apply(scores);
    }
    return Weights(scores);
  }

  REGARD_DEVICE static int block_row(int r) { return Arch::wave() * config.wave_rows() + Scores::row(r); }

  REGARD_DEVICE void write_results() {
    const Params& params = block_.params();
    const View& sinks = params.problem.sinks;
    const float sink =
        sinks.given() ? gpu::load_float<Arch>(sinks, sinks.offset(0, block_.query_head({}))) : -infinity;
    FinishedRow<float> rows[Scores::lane_rows];
    REGARD_UNROLL
    for (int r = 0; r < Scores::lane_rows; ++r) {
      const bool is_padding = block_.row_token(block_row(r)).segment == SegmentToken::padding;
      rows[r] = softmax_.finish(r, is_padding ? -infinity : sink);
    }
    const float keep_scale = config.general() ? params.problem.dropout.keep_scale : 1;
    out_.for_each([&](float& x, int r, int) { x *= rows[r].factor * keep_scale; });
    block_.write_vo(out_);
    if ((Arch::lane() & Arch::Layout::row_lanes) != 0 || !block_.has_first_slice()) return;
    write_rows(params.lse, [&](float* to, int r) { Arch::store(to, rows[r].lse); });
    write_rows(params.stats, [&](float* to, int r) {
      Arch::store(to, rows[r].stats.max);
      Arch::store(to + params.stats.column_stride, rows[r].stats.sum);
    });
  }

  template <class Write>
  REGARD_DEVICE void write_rows(const View& view, Write write) const {
    if (!view.given()) return;
    const int64_t token = int64_t{block_.own().first_row} + block_.first_token() + block_row(0);
    float* first = view.at<float>(view.offset(block_.batch(), block_.query_head({}), token));
    REGARD_UNROLL
    for (int r = 0; r < Scores::lane_rows; ++r) {
      if (block_row(r) < block_.rows()) write(first + Scores::row_step(r) * view.row_stride, r);
    }
  }

  Block<Arch, config> block_;
  Softmax softmax_;
  Tile<Arch, config.wave_rows(), config.dim_v> out_{};
  PhiloxKey dropout_key_;
};

}  // namespace regard::tile
