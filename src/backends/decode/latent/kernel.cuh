// Multi-head latent attention (MLA) with wgmma. The values are the first 512 of the keys' 576 columns, so one
// tile in shared memory serves both products. A block takes 64 rows, each one query under one head, and gets
// its work items and split-KV from the other decode kernels' schedule.
//
// The kernel is warp-specialised. The 64 by 512 accumulator fills half of a multiprocessor's registers, so
// two *summing* warpgroups each hold half of its columns, run p·v, and also load the keys. A third, *scoring*
// warpgroup holds the queries in its registers, and runs q·k and the online softmax. That leaves shared
// memory for three tiles of keys: one being loaded, one being scored and one being summed.
#pragma once

#include "backends/decode/items.hpp"
#include "backends/decode/latent/scoring.cuh"
#include "backends/decode/latent/summing.cuh"

namespace regard::decode::latent {

// `T` is q's type. The cache has the same type, or is e4m3.
template <class T>
struct Attend {
  using Params = MappedParams;
  static constexpr int waves = latent_tiling.waves();
  static constexpr int resident_blocks = 1;
  static constexpr bool waits_itself = true;

  REGARD_SM90 static void run(const Params& mapped, int64_t block) {
    const decode::Params& params = mapped.params;
    if (Arch::thread() == 0) shared().init(mapped.loading_warps());
    Arch::barrier();
    Items<Arch, tiling> items(params, block);
    items.start();
    if (sm90::uniform(Arch::wave()) < summing_warps) {
      sm90::shrink_registers<160>();
      Summing<T> summing(mapped);
      for (WorkItem item; items.next(item);) summing.attend(item, items.roles(item));
    } else {
      sm90::grow_registers<184>();
      Scoring<T> scoring(params);
      for (WorkItem item; items.next(item);) scoring.attend(item, items.roles(item));
    }
  }
};

}  // namespace regard::decode::latent
