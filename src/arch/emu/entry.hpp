// Kernels as functions that the emulator runs. A file is compiled once for each layout that is wanted.
#pragma once

#include "arch/emu/amd.hpp"
#include "arch/emu/arch.hpp"
#include "arch/emu/launcher.hpp"

namespace regard::arch {
#if defined(REGARD_CDNA) || defined(REGARD_RDNA3) || defined(REGARD_RDNA4)
using Target = emu::AmdArch<hip::Generation>;
#else
using Target = emu::Arch<MmaLayout>;
#endif
}  // namespace regard::arch

namespace regard::emu {

// Static, since one name may stand for a kernel of each layout.
template <class Kernel>
static void run_kernel(const void* params, int64_t block) {
  Kernel::run(*static_cast<const typename Kernel::Params*>(params), block);
}

}  // namespace regard::emu

#define REGARD_KERNEL(kernel, ...)                                                  \
  [[maybe_unused]] static const bool kernel##_is_known = ::regard::emu::add_kernel( \
      ::regard::arch::Target::Layout::name, #kernel,                                \
      {&::regard::emu::run_kernel<__VA_ARGS__>, __VA_ARGS__::waves, sizeof(__VA_ARGS__::Params)})
