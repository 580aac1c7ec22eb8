#pragma once

#include "arch/hip/runtime.hpp"

namespace regard::hip {

// For a device that exists and whose architecture was built. It is current for as long as this lives.
class Launcher final : public arch::Launcher {
 public:
  Launcher(int device_index, void* stream)
      : arch::Launcher(devices()[device_index].limits),
        scope_(device_index),
        device_index_(device_index),
        stream_(stream) {}

  bool is_capturing() const override;
  void copy_to_host(const void* source, void* host, size_t bytes) override;

 private:
  void* map(void* memory, size_t bytes) override;
  void start(std::string_view kernel, const arch::Grid& grid, const void* params,
             size_t params_bytes) override;
  void start_compiled(arch::KernelSource source, const arch::Grid& grid, const void* params) override;

  DeviceScope scope_;
  int device_index_;
  void* stream_;
};

}  // namespace regard::hip
