// The 16-bit attention kernel, for forward and for every backward job. It is persistent and warp-specialised:
// each multiprocessor runs one block, which takes work items (schedule.hpp) until none are left.
//
// Warpgroup 0 is the producer. It gives most of its registers to the others, and each of its warps has a
// role:
//
//   warp 0   the scheduler: cuts each item into steps, one for each tile to stream   scheduler.cuh
//   warp 1   streams the other side's k or q                                         loaders.cuh
//   warp 2   streams its v or dout, and the bias                                     loaders.cuh
//   warp 3   loads own tiles and the queries' statistics, and stores results         own_tiles.cuh
//
// In a fused backward kernel, warp 1 also does the work of warp 2, which adds to dq instead (fused_dq.cuh).
//
// The other warpgroups are consumers (forward.cuh, backward.cuh, paired.cuh). Each runs matrix products and
// the softmax for 64 own rows. All warps follow the same sequence of steps at their own pace, and meet at the
// rings of mbarriers in shared.cuh. docs/hopper.md says who fills and frees each ring.
#pragma once

#include "backends/hopper/backward.cuh"
#include "backends/hopper/forward.cuh"
#include "backends/hopper/loaders.cuh"
#include "backends/hopper/own_tiles.cuh"
#include "backends/hopper/paired.cuh"
#include "backends/hopper/registers.hpp"
#include "backends/hopper/scheduler.cuh"
#include "backends/hopper/term_loader.cuh"

namespace regard::hopper {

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

// The kernel's body. Kernels that are compiled at run time call it too.
template <class Element, Tiling T>
REGARD_SM90 void run_block(const Params& params) {
  constexpr Registers registers(T.consumers(), T.accumulator_registers() > 192);
  static_assert(!T.has(folded) || !(T.general() || T.owns_queries()));
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  if (threadIdx.x == 0) shared.init();
  await_earlier_kernels();
  if (threadIdx.x == warp_size && ExtrasOf<T>{params.extras.bits}.has(Extras::dropout))
    shared.dropout_key = params.problem.dropout.key();
  __syncthreads();

  const int warp = uniform(static_cast<int>(threadIdx.x / warp_size));
  if (warp < group_warps) {
    shrink_registers<registers.producer>();
    produce(params, shared, warp);
  } else {
    grow_registers<registers.consumer>();
    const Consumer consumer{warp / group_warps - 1, warp % group_warps};
    if constexpr (T.job == Job::forward) {
      Forward<Element, T>(params, shared, consumer).run();
    } else if constexpr (!T.has(paired)) {
      Backward<Element, T>(params, shared, consumer).run();
    } else if (consumer.group == 0) {
      PairedBackward<Element, T, /*MakesDv=*/true>(params, shared, consumer.warp).run();
    } else {
      PairedBackward<Element, T, /*MakesDv=*/false>(params, shared, consumer.warp).run();
    }
  }
}

template <class Element, int Row>
__global__ void __launch_bounds__(tilings[Row].threads(), 1) attend(const __grid_constant__ Params params) {
  run_block<Element, tilings[Row]>(params);
}

}  // namespace regard::hopper
