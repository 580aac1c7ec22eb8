// Launches kernels on a CUDA stream.
#pragma once

#include "arch/cuda/context.hpp"
#include "arch/cuda/runtime.hpp"
#include "arch/launcher.hpp"

namespace regard::cuda {

// Registers a kernel by name. REGARD_KERNEL calls this while the library loads.
bool add_kernel(std::string_view name, const void* function, size_t params_bytes) noexcept;

// `device_index` must be an index of `devices()`.
arch::DeviceLimits limits_of(int device_index);

// A kernel's entry point, and what the launcher has learnt of it.
struct Kernel {
  const void* function = nullptr;
  size_t params_bytes = 0;
  OncePerContext prepared;
  // A bit for each device on which the kernel may start before earlier work has ended; see entry.cuh.
  std::atomic<uint64_t> devices_starting_early = 0;
};

// Keeps its device current for as long as it lives.
class Launcher final : public arch::Launcher {
 public:
  Launcher(int device_index, void* stream)
      : arch::Launcher(limits_of(device_index)),
        scope_(device_index, stream),
        stream_(static_cast<cudaStream_t>(stream)) {}

  cudaStream_t stream() const { return stream_; }

  // Launches a kernel that is not registered by name, such as `hopper`'s. `grid` has at most 2^31 - 1 blocks.
  void start(Kernel& kernel, const arch::Grid& grid, void** arguments);

  int64_t kernels_started() const override { return kernels_started_; }
  bool is_capturing() const override;
  void copy_to_host(const void* source, void* host, size_t bytes) override;

 private:
  void* map(void* memory, size_t bytes) override;
  void start(std::string_view kernel, const arch::Grid& grid, const void* params,
             size_t params_bytes) override;
  void start_compiled(arch::KernelSource source, const arch::Grid& grid, const void* params) override;
  void start_in_parts(Kernel& kernel, const arch::Grid& grid, const void* params);

  DeviceScope scope_;
  cudaStream_t stream_;
  int64_t kernels_started_ = 0;
};

}  // namespace regard::cuda
