// The queue in shared memory through which the scheduler sends steps to the other warps.
#pragma once

#include "arch/cuda/sm90/barrier.cuh"
#include "backends/hopper/step.cuh"

namespace regard::hopper {

// How many steps the scheduler may run ahead of the slowest warp.
inline constexpr int step_stages = 8;

// The buffers of a ring, indexed by the number of the use. With a `Count` of 0 it takes no room.
template <class Item, int Count>
struct Stages {
  Item item[Count];
  REGARD_SM90 Item& operator[](uint32_t n) { return item[n % Count]; }
};

template <class Item>
struct Stages<Item, 0> {};

// The scheduler's current item. It is in shared memory because that warp has few registers.
template <int Groups>
struct alignas(16) ItemPlan : ItemFields {
  int32_t first_head, shift;
  int32_t other_first_row, other_length;
  float unit;
  // For each warpgroup: the other side's tiles that some of its rows see, and those that need no masking.
  struct alignas(16) {
    Interval touched, covered;
  } tiles[Groups];
};

// This must be the only base class of a block's shared memory. nvcc reads any second base through generic
// addresses, and then treats the consumers' loops as divergent.
template <int Groups>
struct StepQueue {
  Stages<Step, step_stages> steps;
  ItemPlan<Groups> plan;
  Ring<step_stages> step_ring;

  // The steps are read by `loaders` producer warps, and by every warp of the `consumers` warpgroups.
  REGARD_SM90 void init_steps(int loaders, int consumers = Groups) {
    step_ring.init(1, loaders + consumers * group_warps);
  }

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
