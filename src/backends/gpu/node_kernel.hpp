// Writes a score function's nodes to the workspace. They come as kernel parameters, which a captured graph
// keeps by value. A copy from the host would read the plan's memory at each replay, and the graph may outlive
// the plan.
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
