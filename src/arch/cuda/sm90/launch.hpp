// Launches the kernels that are written for sm_90 alone, by their function and not by a registered name.
#pragma once

#include "arch/cuda/launcher.hpp"

namespace regard::sm90 {

// Whether the launcher starts real kernels. A dry run, which only measures the workspace, does not.
inline bool is_live(arch::Launcher& launcher) { return dynamic_cast<cuda::Launcher*>(&launcher) != nullptr; }

// With programmatic dependent launch, the kernel may start while the previous one is still running. So it
// must call `await_earlier_kernels` before it touches global memory.
template <auto Function, class Params>
void launch(arch::Launcher& launcher, const arch::Grid& grid, const Params& params) {
  static_assert(std::is_same_v<decltype(Function), void (*)(Params)>);
  static cuda::Kernel kernel{reinterpret_cast<const void*>(Function)};
  if (!is_live(launcher) || grid.blocks == 0) return;
  void* argument = const_cast<Params*>(&params);
  dynamic_cast<cuda::Launcher&>(launcher).start(kernel, grid, &argument);
}

}  // namespace regard::sm90
