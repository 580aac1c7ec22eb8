// Helpers for the small kernels, which have blocks of one size and a grid-stride loop over their tasks.
#pragma once

#include "arch/cuda/sm90/fragment.cuh"
#include "backends/hopper/small/small.hpp"

namespace regard::hopper {

using namespace sm90;  // NOLINT(google-build-using-namespace): it is the language that these kernels are in

inline constexpr int small_threads = 256;

// Launches a kernel for `tasks` tasks, each of which takes `Threads` threads.
template <int Threads, auto Kernel, class Job>
void launch_tasks(arch::Launcher& launcher, int64_t tasks, const Job& job) {
  const int64_t blocks = lesser<int64_t>(ceil_div<int64_t>(tasks, small_threads / Threads), 1 << 22);
  launch<Kernel>(launcher, {blocks, small_threads / warp_size}, job);
}

template <int Threads, class Body>
REGARD_SM90 void each_task(int64_t tasks, Body body) {
  constexpr int64_t per_block = small_threads / Threads;
  for (int64_t task = blockIdx.x * per_block + threadIdx.x / Threads; task < tasks;
       task += gridDim.x * per_block) {
    body(task);
  }
}

// Returns the coordinate along the fastest axis of a flat index, and leaves the rest in `index`.
REGARD_SM90 int32_t peel(int64_t& index, int32_t size) {
  const int64_t rest = index / size;
  const auto place = static_cast<int32_t>(index - rest * size);
  index = rest;
  return place;
}

}  // namespace regard::hopper
