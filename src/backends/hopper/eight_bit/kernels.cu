#include <utility>

#include "arch/cuda/sm90/launch.hpp"
#include "backends/hopper/eight_bit/kernel.cuh"

namespace regard::hopper::eight_bit {
namespace {

template <int Row>
void launch_row(arch::Launcher& launcher, int32_t blocks, const KernelParams& params) {
  constexpr int shared_bytes = sizeof(Memory<kernels[Row]>);
  static_assert(shared_bytes <= most_shared_bytes, "this kernel needs too much shared memory");
  launch<attend<Row>>(launcher, {blocks, kernels[Row].tiling.threads() / warp_size, shared_bytes}, params);
}

template <int... Row>
auto launcher_of(ptrdiff_t row, std::integer_sequence<int, Row...> /*all*/) {
  static constexpr decltype(&launch_row<0>) all[] = {launch_row<Row>...};
  return all[row];
}

}  // namespace

void launch_kernel(const Kernel& kernel, arch::Launcher& launcher, int32_t blocks,
                   const KernelParams& params) {
  launcher_of(&kernel - kernels, std::make_integer_sequence<int, std::size(kernels)>())(launcher, blocks,
                                                                                        params);
}

}  // namespace regard::hopper::eight_bit
