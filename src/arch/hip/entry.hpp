// Kernels as entry points of an AMD code object, where the host finds them by name.
#pragma once

#include "arch/hip/arch.hpp"

namespace regard::arch {
using Target = hip::Arch;
}

namespace regard::hip {

// A reference to a kernel's first argument where it lies. If the kernel used the argument by name, the
// compiler might copy it to each lane's scratch memory.
template <class Params>
REGARD_DEVICE const Params& first_argument() {
  return *(const Params*)__builtin_amdgcn_kernarg_segment_ptr();  // no other cast changes the address space
}

}  // namespace regard::hip

// This ignores `resident_blocks`, which is tuned for NVIDIA's registers. A kernel takes as many as it needs.
#define REGARD_KERNEL(name, ...)                                                                         \
  extern "C" __attribute__((                                                                             \
      global, amdgpu_flat_work_group_size(1, __VA_ARGS__::waves * ::regard::hip::Arch::wave_size))) void \
  name(const __VA_ARGS__::Params, const int64_t first_block) {                                           \
    __VA_ARGS__::run(::regard::hip::first_argument<__VA_ARGS__::Params>(),                               \
                     first_block + __builtin_amdgcn_workgroup_id_x());                                   \
  }                                                                                                      \
  static_assert(true)
