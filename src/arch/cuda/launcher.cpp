#include "arch/cuda/launcher.hpp"

#include <array>
#include <unordered_map>

#include "arch/cuda/compiler/compiled_kernel.hpp"
#include "arch/kernel.hpp"
#include "base/error.hpp"

namespace regard::cuda {
namespace {

constexpr int64_t most_blocks = INT32_MAX;

std::unordered_map<std::string_view, Kernel>& kernels() {
  static std::unordered_map<std::string_view, Kernel> by_name;
  return by_name;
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

void Launcher::start(Kernel& kernel, const arch::Grid& grid, void** arguments) {
  const uint64_t device = scope_.device() < 64 ? uint64_t{1} << scope_.device() : 0;
  kernel.prepared(scope_, [&] {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel.function), "ask about a kernel");
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits().shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
          "give a kernel its shared memory");
    if (attributes.ptxVersion >= 90) kernel.devices_starting_early |= device;
  });
  cudaLaunchAttribute early_start{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = static_cast<unsigned>(grid.waves * limits().wave_size),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream_,
                                  .attrs = &early_start,
                                  .numAttrs = (kernel.devices_starting_early & device) != 0 ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel.function, arguments), "launch a kernel");
  ++kernels_started_;
}

void Launcher::start(std::string_view kernel, const arch::Grid& grid, const void* params,
                     size_t params_bytes) {
  const auto found = kernels().find(kernel);
  if (found == kernels().end() || found->second.params_bytes != params_bytes) {
    fail(REGARD_INTERNAL_ERROR, "no CUDA kernel ", kernel, " takes ", params_bytes, " bytes of parameters");
  }
  start_in_parts(found->second, grid, params);
}

void Launcher::start_compiled(arch::KernelSource source, const arch::Grid& grid, const void* params) {
  start_in_parts(compiled_kernel(source.text, devices()[scope_.device()].architecture), grid, params);
}

void Launcher::start_in_parts(Kernel& kernel, const arch::Grid& grid, const void* params) {
  for (int64_t first_block = 0; first_block < grid.blocks; first_block += most_blocks) {
    std::array<void*, 2> arguments = {const_cast<void*>(params), &first_block};
    start(kernel, {lesser(grid.blocks - first_block, most_blocks), grid.waves, grid.shared_bytes},
          arguments.data());
  }
}

bool Launcher::is_capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream_, &status), "ask about graph capture");
  return status != cudaStreamCaptureStatusNone;
}

void Launcher::copy_to_host(const void* source, void* host, size_t bytes) {
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, stream_), "copy to the host");
  check(cudaStreamSynchronize(stream_), "wait for a copy to the host");
}

// The mapping is not cached, since a registration ends with the context that made it.
void* Launcher::map(void* memory, size_t bytes) {
  void* mapped = nullptr;
  if (cudaHostGetDevicePointer(&mapped, memory, 0) == cudaSuccess) return mapped;
  const RelaxedCapture relaxed;
  cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
  cudaGetLastError();  // another thread may have registered it first
  check(cudaHostGetDevicePointer(&mapped, memory, 0), "map host memory");
  return mapped;
}

}  // namespace regard::cuda
