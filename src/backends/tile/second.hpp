// Second derivatives, for either side: the tangents of the gradients that backward.hpp computes. No two
// blocks add to the same sum, so there are no atomics.
#pragma once

#include "backends/tile/tangent_block.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Second {
 public:
  REGARD_DEVICE Second(const Params& params, int64_t block)
      : block_(params, assignment_of<config>(params, block)) {}

  REGARD_DEVICE void run() {
    if (block_.empty()) return;
    block_.prepare();
    block_.survey();
    REGARD_NO_UNROLL
    for (Step step = block_.first_step(); step.exists; step = block_.step_after(step)) {
      auto tiles = block_.products(step);
      block_.differentiate(tiles, step);
      if constexpr (config.writes_vo()) Weights(tiles.x).add_to(dvo_, block_.other_operand(Operand::vo));
      Weights(tiles.tdx).add_to(dqk_, block_.other_operand(Operand::qk));
      Weights(tiles.dx).add_to(dqk_, block_.other_operand(Operand::tqk));
    }
    block_.arrive();
    block_.write_gradients(dqk_, dvo_);
  }

 private:
  using Weights = typename Block<Arch, config>::Weights;

  TangentBlock<Arch, config> block_;
  Tile<Arch, config.wave_rows(), config.dim> dqk_{};
  Tile<Arch, config.wave_rows(), config.dim_v> dvo_{};
};

}  // namespace regard::tile
