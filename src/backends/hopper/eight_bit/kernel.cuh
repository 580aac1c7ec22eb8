#pragma once

#include "backends/hopper/eight_bit/forward.cuh"
#include "backends/hopper/eight_bit/loaders.cuh"
#include "backends/hopper/registers.hpp"
#include "backends/hopper/scheduler.cuh"

namespace regard::hopper::eight_bit {

template <int Row>
__global__ void __launch_bounds__(kernels[Row].tiling.threads(), 1)
    attend(const __grid_constant__ KernelParams params) {
  constexpr Kernel kernel = kernels[Row];
  constexpr Tiling tiling = kernel.tiling;
  constexpr Registers registers(tiling.groups, true);
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& memory = *reinterpret_cast<Memory<kernel>*>(bytes);
  if (threadIdx.x == 0) memory.init();
  await_earlier_kernels();
  __syncthreads();

  const int warp = uniform(static_cast<int>(threadIdx.x / warp_size));
  if (warp < group_warps) {
    shrink_registers<registers.producer>();
    if (warp == 0) {
      Scheduler<tiling>(params.common, memory).run();
    } else if (warp == 1) {
      load_keys(params, memory);
    } else if (warp == 2) {
      load_values(params.staged, memory);
    } else {
      prefetch_queries(params.common, memory);
    }
  } else {
    grow_registers<registers.consumer>();
    Forward<kernel>(params, memory, {warp / group_warps - 1, warp % group_warps}).run();
  }
}

}  // namespace regard::hopper::eight_bit
