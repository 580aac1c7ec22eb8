// The table of 8-bit kernels.
#pragma once

#include "backends/hopper/eight_bit/staged.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper::eight_bit {

// The type of the product q·k: e4m3 for inputs of that type, or int8 for quantised 16-bit inputs.
enum class Scores : uint8_t { e4m3, int8 };

struct Kernel {
  Scores scores;
  Tiling tiling;

  constexpr bool rounds() const { return scores == Scores::int8; }
};

constexpr Kernel kernel_for(Scores scores, int dim, int groups, int k_stages, int v_stages, int pipelining) {
  return {scores,
          {Job::forward, Family::plain, dim, dim, groups, tile_keys, 1, k_stages, v_stages, 0, pipelining}};
}

// Each type's rows are in order of head dim. There is no int8 kernel for 64, where 16 bits are as fast.
inline constexpr Kernel kernels[] = {
    kernel_for(Scores::e4m3, 64, 3, 4, 4, overlapped),
    kernel_for(Scores::e4m3, 128, 3, 2, 4, 0),
    kernel_for(Scores::e4m3, 256, 2, 2, 2, ping_pong | overlapped),
    kernel_for(Scores::int8, 128, 3, 2, 4, 0),
    kernel_for(Scores::int8, 256, 2, 2, 2, ping_pong | paced | overlapped),
};

}  // namespace regard::hopper::eight_bit
