// The 8-bit kernels that are built, and what they are told.
#pragma once

#include "arch/launcher.hpp"
#include "backends/hopper/eight_bit/staged.hpp"
#include "backends/hopper/params.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper::eight_bit {

// What q and k are multiplied in: e4m3 as they come, or int8 that they are rounded to from 16 bits.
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

// In order of size. At head dim 64, int8 scores are no faster than 16-bit ones.
inline constexpr Kernel kernels[] = {
    kernel_for(Scores::e4m3, 64, 3, 4, 4, overlapped),
    kernel_for(Scores::e4m3, 128, 3, 2, 4, 0),
    kernel_for(Scores::e4m3, 256, 2, 2, 2, ping_pong | overlapped),
    kernel_for(Scores::int8, 128, 3, 2, 4, 0),
    kernel_for(Scores::int8, 256, 2, 2, 2, ping_pong | paced | overlapped),
};

struct KernelParams {
  Params common;  // of its tensor maps, only `other_qk` is used
  Staged staged;
};

// For a row of `kernels`.
void launch_kernel(const Kernel& kernel, arch::Launcher& launcher, int32_t blocks,
                   const KernelParams& params);

}  // namespace regard::hopper::eight_bit
