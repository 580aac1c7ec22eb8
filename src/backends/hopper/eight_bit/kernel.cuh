// The 8-bit forward kernel. It is persistent and warp-specialised like the 16-bit one (../kernel.cuh), and
// shares its scheduler, masking and online softmax. It differs in four ways:
//
// - An 8-bit wgmma cannot transpose an operand, so small kernels first stage v in transposed tiles, and k
//   too where it is paged or must be quantised (staged.hpp).
// - Consumers load their own queries, and quantise them on the way if they are 16-bit (queries.cuh).
// - q·k is in e4m3 or int8. p·v is always in e4m3.
// - The tensor cores sum e4m3 products with few bits, so `out` is accumulated in two levels (sums.cuh).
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
