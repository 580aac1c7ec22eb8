#include "arch/cuda/launcher.hpp"

#include <array>
#include <atomic>
#include <unordered_map>

#include "arch/cuda/runtime.hpp"
#include "arch/kernel.hpp"
#include "base/error.hpp"

namespace regard::cuda {
namespace {

constexpr int shared_bytes_without_asking = 48 * 1024;
constexpr int64_t most_blocks = INT32_MAX;

struct Kernel {
  const void* function = nullptr;
  size_t params_bytes = 0;
  std::atomic<uint64_t> devices_asked = 0;  // for more shared memory; devices from 64 on are asked each time
};

std::unordered_map<std::string_view, Kernel>& kernels() {
  static std::unordered_map<std::string_view, Kernel> by_name;
  return by_name;
}

void allow_shared_bytes(Kernel& kernel, int device_index, int bytes) {
  const uint64_t device = device_index < 64 ? uint64_t{1} << device_index : 0;
  if ((kernel.devices_asked & device) != 0) return;
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "give a kernel its shared memory");
  kernel.devices_asked |= device;
}

}  // namespace

bool add_kernel(std::string_view name, const void* function, size_t params_bytes) noexcept {
  Kernel& kernel = kernels()[name];
  kernel.function = function;
  kernel.params_bytes = params_bytes;
  return true;
}

arch::DeviceLimits limits_of(int device_index) {
  const DeviceInfo& device = devices()[device_index];
  return {arch::MmaLayout::wave_size, device.multiprocessors, device.shared_bytes_per_block, device.l2_bytes};
}

void Launcher::zero(void* memory, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream_)), "clear memory");
}

void Launcher::start(std::string_view kernel, const arch::Grid& grid, const void* params,
                     size_t params_bytes) {
  const auto found = kernels().find(kernel);
  if (found == kernels().end() || found->second.params_bytes != params_bytes) {
    fail(REGARD_INTERNAL_ERROR, "no CUDA kernel ", kernel, " takes ", params_bytes, " bytes of parameters");
  }
  if (grid.shared_bytes > shared_bytes_without_asking) {
    allow_shared_bytes(found->second, device_index_, limits().shared_bytes);
  }
  for (int64_t first_block = 0; first_block < grid.blocks; first_block += most_blocks) {
    const auto blocks = static_cast<unsigned>(lesser(grid.blocks - first_block, most_blocks));
    std::array<void*, 2> arguments = {const_cast<void*>(params), &first_block};
    check(cudaLaunchKernel(found->second.function, blocks, grid.waves * limits().wave_size, arguments.data(),
                           grid.shared_bytes, static_cast<cudaStream_t>(stream_)),
          "launch a kernel");
  }
}

}  // namespace regard::cuda
