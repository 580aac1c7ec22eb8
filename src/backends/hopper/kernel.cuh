// The one kernel: a persistent block of a producer warpgroup and its consumers.
#pragma once

#include "backends/hopper/backward.cuh"
#include "backends/hopper/forward.cuh"
#include "backends/hopper/loaders.cuh"
#include "backends/hopper/own_tiles.cuh"
#include "backends/hopper/scheduler.cuh"
#include "backends/hopper/term_loader.cuh"

namespace regard::hopper {

// For each thread. The consumers share the rest.
constexpr int producer_registers(Tiling tiling) {
  if (tiling.groups > 2) return 32;
  return tiling.accumulator_registers() > 192 ? 24 : 40;
}

constexpr int consumer_registers(Tiling tiling) {
  const int at_launch = 65536 / tiling.threads() / 8 * 8;
  return (at_launch * (tiling.groups + 1) - producer_registers(tiling)) / tiling.groups / 8 * 8;
}

template <Tiling T>
REGARD_SM90 void produce(const Params& params, Shared<T>& shared, int warp) {
  Loaders<T> loaders(params, shared);
  if (warp == 0) {
    Scheduler<T>(params, shared).run();
  } else if (warp == 1) {
    loaders.template run<true, T.fused()>();
  } else if (warp == 2) {
    if constexpr (T.fused()) {
      add_dq_pieces(params, shared);
    } else {
      loaders.template run<false, true>();
    }
  } else {
    OwnTiles<T> own(params, shared);
    shared.follow_steps([&](uint32_t n, StepFlags flags) {
      if constexpr (!T.owns_queries()) load_terms(params, shared, n);
      own.follow(shared.steps[n], flags);
    });
    own.finish();
  }
}

template <class Element, int Row>
__global__ void __launch_bounds__(tilings[Row].threads(), 1) attend(const __grid_constant__ Params params) {
  constexpr Tiling tiling = tilings[Row];
  static_assert(!tiling.has(folded) || !(tiling.general() || tiling.owns_queries()));
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<tiling>*>(memory);
  if (threadIdx.x == 0) shared.init();
  await_earlier_kernels();
  if (tiling.general() && threadIdx.x == warp_size && params.problem.dropout.active)
    shared.dropout_key = params.problem.dropout.key();
  __syncthreads();

  const int warp = uniform(static_cast<int>(threadIdx.x / warp_size));
  if (warp < group_warps) {
    shrink_registers<producer_registers(tiling)>();
    produce(params, shared, warp);
  } else {
    grow_registers<consumer_registers(tiling)>();
    const Consumer consumer{warp / group_warps - 1, warp % group_warps};
    if constexpr (tiling.job == Job::forward) {
      Forward<Element, tiling>(params, shared, consumer).run();
    } else {
      Backward<Element, tiling>(params, shared, consumer).run();
    }
  }
}

}  // namespace regard::hopper
