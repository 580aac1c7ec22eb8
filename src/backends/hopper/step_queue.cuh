// The part of a block's shared memory through which the scheduler leads the other warps.
#pragma once

#include "arch/cuda/sm90/barrier.cuh"
#include "backends/hopper/step.cuh"

namespace regard::hopper {

// How far the scheduler may run ahead.
inline constexpr int step_stages = 8;

// An array that takes no room where a kernel has no use for it.
template <class Item, int Count>
struct Stages {
  Item item[Count];
  REGARD_SM90 Item& operator[](uint32_t n) { return item[n % Count]; }
};

template <class Item>
struct Stages<Item, 0> {};

// The scheduler keeps its item here, since it has few registers.
template <int Groups>
struct alignas(16) ItemPlan : ItemFields {
  int32_t first_head, shift;
  int32_t other_first_row, other_length;
  float unit;
  // The other tiles that any of a warpgroup's rows sees, and those that all of its rows see whole.
  struct alignas(16) {
    Interval touched, covered;
  } tiles[Groups];
};

// It must be the only base of a block's memory: nvcc reads any other through generic addresses, and then
// takes the consumers' loops for divergent.
template <int Groups>
struct StepQueue {
  Stages<Step, step_stages> steps;
  ItemPlan<Groups> plan;
  Ring<step_stages> step_ring;

  // Every consumer warp reads the steps, and so many producer warps besides the scheduler.
  REGARD_SM90 void init_steps(int loaders) { step_ring.init(1, Groups * group_warps + loaders); }

  // Step n stays readable until it is released.
  REGARD_SM90 StepFlags await_step(uint32_t n) {
    step_ring.wait(n);
    return {uniform(steps[n].flags)};
  }

  // Calls body(n, flags) for every step.
  template <class Body>
  REGARD_SM90 void follow_steps(Body body) {
    for (uint32_t n = 0;; ++n) {
      const StepFlags flags = await_step(n);
      if (flags.stop()) return;
      body(n, flags);
      step_ring.release(n);
    }
  }
};

}  // namespace regard::hopper
