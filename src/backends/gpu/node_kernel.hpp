// Stores nodes that come as its parameters. Unlike a copy from the host, that lets a graph outlive the plan.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/score_function.hpp"

namespace regard::gpu {

struct NodeParams {
  static constexpr int32_t most = 64;
  ScoreNode* to = nullptr;
  int32_t count = 0;
  ScoreNode nodes[most];
};

template <class Arch>
struct StoreNodes : SmallKernel {
  using Params = NodeParams;

  REGARD_DEVICE static void run(const Params& params, int64_t /*block*/) {
    static_assert(Params::most <= waves * Arch::wave_size);
    if (Arch::thread() < params.count) Arch::store(params.to + Arch::thread(), params.nodes[Arch::thread()]);
  }
};

}  // namespace regard::gpu
