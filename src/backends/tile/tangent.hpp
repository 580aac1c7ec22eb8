// Forward mode (JVP): a block owns queries, and sums out and its tangent in one walk over their keys.
#pragma once

#include "backends/tile/tangent_block.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Tangent {
 public:
  REGARD_DEVICE Tangent(const Params& params, int64_t block)
      : block_(params, assignment_of<config>(params, block)) {}

  REGARD_DEVICE void run() {
    if (block_.empty()) return;
    block_.prepare();
    block_.survey();
    const float tsink = gpu::tsink_of<Arch>(block_.params().tsinks, block_.query_head({}));
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r) rows_[r] = RunningMean::of_sink(block_.sink_of(r), tsink);

    REGARD_NO_UNROLL
    for (Step step = block_.first_step(); step.exists; step = block_.step_after(step)) {
      auto tiles = block_.products(step);
      block_.score(tiles, step, [](float, float, int, int) {});
      weigh(tiles.x, tiles.tx);
      if (block_.drops()) {
        const auto keep = block_.draw(step);
        keep.apply(tiles.x);
        keep.apply(tiles.tx);
      }
      const Weights weights(tiles.x);
      Weights(tiles.tx).add_to(tout_, block_.other_operand(Operand::vo));
      weights.add_to(out_, block_.other_operand(Operand::vo));
      weights.add_to(tout_, block_.other_operand(Operand::tvo));
    }
    block_.arrive();
    write_results();
  }

 private:
  using Scores = typename Block<Arch, config>::Scores;
  using Weights = typename Block<Arch, config>::Weights;
  static constexpr int lane_rows = Scores::lane_rows;

  // Turns the scores and their tangents into the weights and their tangents. It also corrects `out_` and
  // `tout_` for each row's new max and new mean; see `RunningMean`.
  REGARD_DEVICE void weigh(Scores& x, Scores& tx) {
    const auto across_row = [](float value, auto join) {
      return arch::reduce<Arch, Arch::Layout::row_lanes>(value, join);
    };
    float shrink[lane_rows];
    float drift[lane_rows];
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r) {
      float max = rows_[r].max;
      REGARD_UNROLL
      for (int c = 0; c < Scores::lane_columns; ++c) max = __builtin_fmaxf(max, x(r, c));
      max = across_row(max, arch::Greatest{});
      shrink[r] = gpu::Math<Arch>::exp(rows_[r].max - max);
      rows_[r].max = max;

      float sum = 0;
      float moment = 0;
      REGARD_UNROLL
      for (int c = 0; c < Scores::lane_columns; ++c) {
        sum += x(r, c) = gpu::Math<Arch>::exp(x(r, c) - max);
        if (x(r, c) == 0) tx(r, c) = 0;
        moment = __builtin_fmaf(x(r, c), tx(r, c), moment);
      }
      sum = across_row(sum, arch::Sum{});
      drift[r] = rows_[r].add(shrink[r], sum, across_row(moment, arch::Sum{}));
    }
    tx.for_each([&](float& tangent, int r, int c) { tangent = x(r, c) * (tangent - rows_[r].mean); });
    out_.for_each([&](float& out, int r, int c) {
      out *= shrink[r];
      tout_(r, c) = __builtin_fmaf(out, -drift[r], tout_(r, c) * shrink[r]);
    });
  }

  REGARD_DEVICE void write_results() {
    float factor[lane_rows];
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r)
      factor[r] = rows_[r].reciprocal_sum() * block_.problem().dropout.keep_scale;
    tout_.for_each([&](float& x, int r, int) { x *= factor[r]; });
    block_.write_vo(tout_);
    block_.write_rows(block_.params().lse, [&](float* to, int r) { Arch::store(to, rows_[r].mean); });
  }

  TangentBlock<Arch, config> block_;
  RunningMean rows_[lane_rows];
  Tile<Arch, config.wave_rows(), config.dim_v> out_{}, tout_{};
};

}  // namespace regard::tile
