// Backward at head dims above 64, where the bandwidth of shared memory is the limit. In backward.hpp a wave
// has registers for the dk and dv of only 16 keys, so it loads one fragment for each that it multiplies. Here
// P and dS pass through shared memory, and each wave sums a *patch* of dk or dv, of 64 keys by up to 64
// columns. Every product is then cut into such patches, which load a half or a quarter as much.
#pragma once

#include "backends/tile/backward_block.hpp"
#include "backends/tile/dq_sums.hpp"

namespace regard::tile {

template <class Arch, Config config>
class WideBackward {
 public:
  REGARD_DEVICE WideBackward(const Params& params, int64_t block)
      : block_(params, assignment_of<config>(params, block)) {}

  // With two stages, half of the waves fetch late, so that some multiply while others compute addresses.
  REGARD_DEVICE void run() {
    if (block_.empty()) return;
    block_.fetch_own_vo();
    block_.fetch_own_qk();
    block_.survey();
    Step step = block_.first_step();
    fetch_queries(step, 0);
    if (step.exists) block_.fetch_terms(step);
    REGARD_NO_UNROLL
    for (int stage = 0; step.exists; stage ^= config.stages - 1) {
      const Step next = block_.step_after(step);
      block_.arrive();
      if (two_stages && sums_dk()) fetch_queries(next, stage ^ 1);
      offer_weights(step, stage);
      if (two_stages && !sums_dk()) fetch_queries(next, stage ^ 1);
      Arch::barrier();
      if (next.exists) block_.fetch_terms(next);
      add_to_patch(stage);
      if (!two_stages) {
        Arch::barrier();
        fetch_queries(next, 0);
      }
      DqShare<Arch, config>::add(block_, step);
      step = next;
    }
    block_.arrive();
    write_patch();
  }

 private:
  using Block = BackwardBlock<Arch, config>;
  using T = typename Block::T;
  using Weights = Staged<T, config.rows, config.columns>;

  static constexpr bool two_stages = config.stages == 2;
  // Half of the waves sum a patch of dk each, and half one of dv.
  static constexpr int patches = config.waves / 2;
  static constexpr int patch_rows = 64;
  static constexpr int patches_across = patches / (config.rows / patch_rows);
  static constexpr int patch_columns = config.dim / patches_across;
  static_assert(config.job == Job::dqkv && !config.general() && config.dim == config.dim_v && planes<T> == 1);
  static_assert(patch_columns % side == 0 && patch_columns <= arch::panel_columns);

  REGARD_DEVICE static bool sums_dk() { return Arch::wave() < patches; }
  REGARD_DEVICE static int first_key() { return Arch::wave() % patches / patches_across * patch_rows; }
  REGARD_DEVICE static int first_column() { return Arch::wave() % patches_across * patch_columns; }

  REGARD_DEVICE void fetch_queries(Step step, int stage) const {
    block_.fetch_other_qk(step, stage).finish();
    block_.fetch_other_vo(step, stage).finish();
  }

  REGARD_DEVICE void offer_weights(Step step, int stage) const {
    auto qk = Block::qk_products(stage);
    auto vo = Block::vo_products(stage);
    block_.differentiate(qk, vo, step);
    const int row = config.first_row(Arch::wave());
    const int column = config.first_column(Arch::wave());
    tile::stage(Weights{Block::shared().weights}, qk, row, column);
    tile::stage(Weights{Block::shared().ds}, vo, row, column);
  }

  // dk += dS * q, or dv += P * dout.
  REGARD_DEVICE void add_to_patch(int stage) {
    constexpr SharedPlan shared = Block::shared();
    const Weights left = Weights{sums_dk() ? shared.ds : shared.weights}.from_row(first_key());
    const auto right = sums_dk() ? Block::other_qk(stage) : Block::other_vo(stage);
    add_product<T, config.columns, false>(
        sums_, [&](int row, int depth) { return load_planes<Arch::load_left>(left, row, depth); },
        [&](int column, int depth) {
          return load_planes<Arch::load_right_transposed>(right, depth, first_column() + column);
        });
  }

  REGARD_DEVICE void write_patch() {
    const Params& params = block_.params();
    const float factor = sums_dk() ? params.problem.scale : 1;
    sums_.for_each([&](float& x, int, int) { x *= factor; });
    write_tile<T, config.waves, config.family>(
        sums_, block_.own_region(sums_dk() ? params.results.qk : params.results.vo, first_column()),
        Block::shared().result_qk, first_key());
  }

  Block block_;
  Tile<Arch, patch_rows, patch_columns> sums_{};
};

}  // namespace regard::tile
