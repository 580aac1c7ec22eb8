// The 8-bit kernels' parameters, and their launch.
#pragma once

#include "arch/launcher.hpp"
#include "backends/hopper/eight_bit/tilings.hpp"
#include "backends/hopper/params.hpp"

namespace regard::hopper::eight_bit {

struct KernelParams {
  Params common;  // of its tensor maps, only `other_qk` is used
  Staged staged;
};

// `kernel` must be a row of `kernels`.
void launch_kernel(const Kernel& kernel, arch::Launcher& launcher, int32_t blocks,
                   const KernelParams& params);

}  // namespace regard::hopper::eight_bit
