// A kind of GPU (CUDA, HIP or the emulator), as the back ends that are written over an `Arch` need it.
#pragma once

#include <memory>

#include "arch/launcher.hpp"
#include "backends/backend.hpp"

namespace regard::gpu {

struct Platform {
  // Whether the device exists, and this build has kernels that it can run.
  DeviceSupport (*survey)(int device_index);

  // The rest need a usable device. A launcher makes its device current for as long as it lives.
  arch::DeviceLimits (*limits)(int device_index);
  std::unique_ptr<arch::Launcher> (*launcher)(const Call& call, const Execution& execution,
                                              size_t workspace_bytes);
  // Whether its launcher takes an `arch::KernelSource`.
  bool (*can_compile)(int device_index) = [](int /*device_index*/) { return false; };
  // Whether it can also run the kernels that are written for sm_90's warpgroups, and this build has them.
  bool (*has_warpgroups)(int device_index) = [](int /*device_index*/) { return false; };
};

extern const Platform cuda_platform;
extern const Platform hip_platform;
extern const Platform emulated_platform;  // on the CPU, for tests

}  // namespace regard::gpu
