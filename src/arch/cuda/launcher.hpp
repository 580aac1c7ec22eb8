#pragma once

#include "arch/launcher.hpp"

namespace regard::cuda {

// For REGARD_KERNEL, while the library loads.
bool add_kernel(std::string_view name, const void* function, size_t params_bytes) noexcept;

// Of a device that exists.
arch::DeviceLimits limits_of(int device_index);

// The device must be current for as long as this is used.
class Launcher final : public arch::Launcher {
 public:
  Launcher(int device_index, void* stream)
      : arch::Launcher(limits_of(device_index)), device_index_(device_index), stream_(stream) {}

  void zero(void* memory, size_t bytes) override;

 private:
  void start(std::string_view kernel, const arch::Grid& grid, const void* params,
             size_t params_bytes) override;

  int device_index_;
  void* stream_;
};

}  // namespace regard::cuda
