// The second pass, for either side: the tangents of backward.hpp's sums. No two blocks share a sum.
#pragma once

#include "backends/tile/tangent_block.hpp"

namespace regard::tile {

template <class Arch, Config config, class Walker>
class Second {
 public:
  REGARD_DEVICE Second(const Params& params, int64_t block)
      : block_(params, assignment_of<config>(params, block)) {}

  REGARD_DEVICE void run() {
    if (block_.empty()) return;
    block_.prepare();
    block_.survey();
    block_.walk([&](Step step, auto tiles) {
      block_.differentiate(tiles, step);
      const Weights tdx(tiles.tdx);
      const Weights dx(tiles.dx);
      if constexpr (config.writes_vo()) block_.add(dvo_, Weights(tiles.x), Operand::vo);
      block_.add(dqk_, tdx, Operand::qk);
      block_.add(dqk_, dx, Operand::tqk);
    });
    block_.arrive();
    block_.write_gradients(dqk_, dvo_);
  }

 private:
  using Weights = typename Walker::Weights;

  Walker block_;
  Tile<Arch, config.wave_rows(), config.dim> dqk_{};
  Tile<Arch, config.wave_rows(), config.dim_v> dvo_{};
};

}  // namespace regard::tile
