#pragma once

#include "arch/launcher.hpp"

namespace regard::gpu {

// The block size that the helper kernels before and after attention share.
struct SmallKernel {
  static constexpr int waves = 4;
  static constexpr int resident_blocks = 4;
  static constexpr bool is_small = true;

  static constexpr arch::Grid grid(int64_t blocks) { return {blocks, waves, 0}; }
  static constexpr arch::Grid grid_of_waves(int64_t count) { return grid(ceil_div<int64_t>(count, waves)); }
};

}  // namespace regard::gpu
