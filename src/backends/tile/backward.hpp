// Backward, for either side. With P the weights and dS the gradient of the scores, a block that owns queries
// sums dq = dS * k. One that owns keys holds both tiles transposed, and sums dk = dS * q and dv = P * dout.
// No two blocks add to the same sum, so the bits repeat, unless the blocks that own keys also add to dq
// (dq_sums.hpp).
#pragma once

#include "backends/tile/backward_block.hpp"
#include "backends/tile/dq_sums.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Backward {
 public:
  REGARD_DEVICE Backward(const Params& params, int64_t block)
      : block_(params, assignment_of<config>(params, block)) {}

  REGARD_DEVICE void run() {
    if (block_.empty()) return;
    block_.prepare();
    if constexpr (config.pieced()) {
      walk_in_pieces();
    } else if constexpr (config.job == Job::dv) {
      walk_for_dv();
    } else {
      walk();
    }
    block_.arrive();
    block_.write_gradients(dqk_, dvo_);
  }

 private:
  using Scores = typename Block<Arch, config>::Scores;
  using Weights = typename Block<Arch, config>::Weights;

  // The other side's two tensors have one buffer each, and one is fetched while the other is multiplied.
  REGARD_DEVICE void walk() {
    block_.fetch_own_vo();
    block_.fetch_own_qk();
    block_.survey();
    Step step = block_.first_step();
    auto coming_vo = block_.fetch_other_vo(step);
    REGARD_NO_UNROLL
    while (step.exists) {
      const Step next = block_.step_after(step);
      block_.arrive(coming_vo);
      const auto coming_qk = block_.fetch_other_qk(step);
      block_.fetch_terms(step);
      Scores vo = block_.vo_products();
      block_.arrive(coming_qk);
      if (!config.writes_vo()) coming_vo = block_.fetch_other_vo(next);
      Scores qk = block_.qk_products();
      block_.differentiate(qk, vo, step);
      const Weights ds(vo);
      if constexpr (config.can_share_dq()) DqShare<Arch, config>::offer(block_, vo);
      if constexpr (config.writes_vo()) Weights(qk).add_to(dvo_, block_.other_vo());
      if (config.owns_keys()) Arch::barrier();
      if (config.writes_vo()) coming_vo = block_.fetch_other_vo(next);
      if constexpr (config.can_share_dq()) DqShare<Arch, config>::add(block_, step);
      ds.add_to(dqk_, block_.other_qk());
      step = next;
    }
  }

  REGARD_DEVICE void walk_for_dv() {
    block_.fetch_own_qk();
    block_.survey();
    Step step = block_.first_step();
    auto queries = block_.fetch_other_qk(step);
    REGARD_NO_UNROLL
    while (step.exists) {
      const Step next = block_.step_after(step);
      block_.arrive(queries);
      const auto douts = block_.fetch_other_vo(step);
      block_.fetch_terms(step);
      Scores qk = block_.qk_products();
      block_.arrive(douts);
      queries = block_.fetch_other_qk(next);
      Scores unused{};
      block_.differentiate(qk, unused, step);
      Weights(qk).add_to(dvo_, block_.other_vo());
      step = next;
    }
  }

  REGARD_DEVICE void walk_in_pieces() {
    block_.survey();
    REGARD_NO_UNROLL
    for (Step step = block_.first_step(); step.exists; step = block_.step_after(step)) {
      if constexpr (config.writes_qk()) block_.fetch_other_qk(step).finish();
      if constexpr (config.writes_vo()) block_.fetch_other_vo(step).finish();
      block_.fetch_terms(step);
      Scores vo = config.writes_qk() ? block_.pieced_vo_products(step) : Scores{};
      Scores qk = block_.pieced_qk_products(step);
      block_.differentiate(qk, vo, step);
      if constexpr (config.writes_vo()) Weights(qk).add_to(dvo_, block_.other_vo());
      if constexpr (config.writes_qk()) Weights(vo).add_to(dqk_, block_.other_qk());
      Arch::barrier();
    }
  }

  BackwardBlock<Arch, config> block_;
  Tile<Arch, config.wave_rows(), config.dim> dqk_{};
  Tile<Arch, config.wave_rows(), config.dim_v> dvo_{};
};

}  // namespace regard::tile
