// Zeroes a part of the workspace. Unlike the runtime's memset, a kernel can overlap the launches beside it.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "base/workspace.hpp"

namespace regard::gpu {

// A range to zero. Another kernel can take the job on, by calling `Clear::run`.
struct ClearJob {
  arch::Chunk* memory = nullptr;
  int64_t chunks = 0;
  int64_t blocks = 0;  // of the kernel that does it

  // `blocks` is the least size of the grid, for a kernel that has other work too.
  static ClearJob of(Workspace::Range range, int64_t blocks = 0) {
    constexpr int64_t chunks_per_block = 1024;
    const auto chunks = static_cast<int64_t>(range.bytes / arch::Chunk::bytes);
    return {reinterpret_cast<arch::Chunk*>(range.data), chunks,
            greater(blocks, ceil_div(chunks, chunks_per_block))};
  }
};

template <class Arch>
struct Clear : SmallKernel {
  using Params = ClearJob;

  REGARD_DEVICE static void run(const Params& job, int64_t block) {
    constexpr int threads = waves * Arch::wave_size;
    for (int64_t chunk = block * threads + Arch::thread(); chunk < job.chunks; chunk += job.blocks * threads)
      Arch::store(job.memory + chunk, arch::Chunk{});
  }
};

inline void clear(Workspace::Range range, arch::Launcher& launcher) {
  const ClearJob job = ClearJob::of(range);
  launcher.launch("clear_chunks", SmallKernel::grid(job.blocks), job);
}

}  // namespace regard::gpu
