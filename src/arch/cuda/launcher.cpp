#include "arch/cuda/launcher.hpp"

#include <array>
#include <atomic>
#include <unordered_map>

#include "arch/cuda/runtime.hpp"
#include "arch/kernel.hpp"
#include "base/error.hpp"

namespace regard::cuda {
namespace {

constexpr int64_t most_blocks = INT32_MAX;

struct Kernel {
  const void* function = nullptr;
  size_t params_bytes = 0;
  // A bit for each device. Devices from 64 on are asked each time.
  std::atomic<uint64_t> devices_prepared = 0;
  std::atomic<uint64_t> devices_starting_early = 0;
};

std::unordered_map<std::string_view, Kernel>& kernels() {
  static std::unordered_map<std::string_view, Kernel> by_name;
  return by_name;
}

// Returns whether the device's code for this kernel waits for earlier work by itself; see entry.cuh.
bool prepare(Kernel& kernel, int device_index, int shared_bytes) {
  const uint64_t device = device_index < 64 ? uint64_t{1} << device_index : 0;
  if ((kernel.devices_prepared & device) != 0) return (kernel.devices_starting_early & device) != 0;
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "give a kernel its shared memory");
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel.function), "ask about a kernel");
  const bool starts_early = attributes.ptxVersion >= 90;
  if (starts_early) kernel.devices_starting_early |= device;
  kernel.devices_prepared |= device;
  return starts_early;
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
  cudaLaunchAttribute early_start{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{
      .blockDim = static_cast<unsigned>(grid.waves * limits().wave_size),
      .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
      .stream = static_cast<cudaStream_t>(stream_),
      .attrs = &early_start,
      .numAttrs = prepare(found->second, device_index_, limits().shared_bytes) ? 1U : 0U};
  for (int64_t first_block = 0; first_block < grid.blocks; first_block += most_blocks) {
    config.gridDim = static_cast<unsigned>(lesser(grid.blocks - first_block, most_blocks));
    std::array<void*, 2> arguments = {const_cast<void*>(params), &first_block};
    check(cudaLaunchKernelExC(&config, found->second.function, arguments.data()), "launch a kernel");
  }
}

}  // namespace regard::cuda
