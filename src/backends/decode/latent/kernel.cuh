// Latent attention on sm_90's warpgroups: 64 rows against a cache whose values are its keys' first columns.
//
// 64 rows of 512 sums fill half of a multiprocessor's registers, so each of two *summing* warpgroups has half
// of the columns. They also load the keys. A third holds the queries in its registers and makes the weights,
// which leaves shared memory for three tiles of keys: one to load, one to score and one to sum.
#pragma once

#include "backends/decode/items.hpp"
#include "backends/decode/latent/scoring.cuh"
#include "backends/decode/latent/summing.cuh"

namespace regard::decode::latent {

// `T` is q's type. The cache has it too, or is in e4m3.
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
