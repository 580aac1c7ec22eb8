// Kernels as functions that the emulator runs. A file is compiled once for each layout that is wanted.
#pragma once

#include "arch/emu/arch.hpp"
#include "arch/emu/launcher.hpp"

#ifndef REGARD_EMULATED_LAYOUT
#define REGARD_EMULATED_LAYOUT MmaLayout
#endif

namespace regard::arch {
using Target = emu::Arch<REGARD_EMULATED_LAYOUT>;
}

namespace regard::emu {

template <class Kernel>
void run_kernel(const void* params, int64_t block) {
  Kernel::run(*static_cast<const typename Kernel::Params*>(params), block);
}

}  // namespace regard::emu

#define REGARD_KERNEL(kernel, ...)                                                  \
  [[maybe_unused]] static const bool kernel##_is_known = ::regard::emu::add_kernel( \
      ::regard::arch::Target::Layout::name, #kernel,                                \
      {&::regard::emu::run_kernel<__VA_ARGS__>, __VA_ARGS__::waves, sizeof(__VA_ARGS__::Params)})
