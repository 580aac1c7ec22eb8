// Divides a batch between two kernels. Each gets lengths in which the other's sequences have no queries.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/sequence.hpp"

namespace regard::tile {

struct RouteParams {
  Side queries;
  int32_t batch = 0;
  int32_t most_short = 0;
  int32_t* short_lengths = nullptr;
  int32_t* long_lengths = nullptr;
};

template <class Arch>
struct Route : gpu::SmallKernel {
  using Params = RouteParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t batch = block * waves * Arch::wave_size + Arch::thread();
    if (batch >= params.batch) return;
    const int32_t length = span_of(params.queries, static_cast<int32_t>(batch)).length;
    Arch::store(params.short_lengths + batch, length <= params.most_short ? length : 0);
    Arch::store(params.long_lengths + batch, length <= params.most_short ? 0 : length);
  }
};

}  // namespace regard::tile
