#pragma once

#include "arch/cuda/launcher.hpp"

namespace regard::sm90 {

// Otherwise it is a dry run.
inline bool is_live(arch::Launcher& launcher) { return dynamic_cast<cuda::Launcher*>(&launcher) != nullptr; }

// A kernel may set itself up while the one before is ending. So it must call `await_earlier_kernels` before
// it touches global memory.
template <auto Function, class Params>
void launch(arch::Launcher& launcher, const arch::Grid& grid, const Params& params) {
  static_assert(std::is_same_v<decltype(Function), void (*)(Params)>);
  static cuda::Kernel kernel{reinterpret_cast<const void*>(Function)};
  if (!is_live(launcher) || grid.blocks == 0) return;
  void* argument = const_cast<Params*>(&params);
  dynamic_cast<cuda::Launcher&>(launcher).start(kernel, grid, &argument);
}

}  // namespace regard::sm90
