#pragma once

#include <vector>

#include "arch/emu/machine.hpp"
#include "arch/launcher.hpp"

namespace regard::emu {

struct Kernel {
  KernelBody body = nullptr;
  int waves = 0;
  size_t params_bytes = 0;
};

// REGARD_KERNEL registers each kernel with this while the library loads.
bool add_kernel(std::string_view layout, std::string_view name, const Kernel& kernel) noexcept;
// Null if there is none.
const Kernel* find_kernel(std::string_view layout, std::string_view name);

// Runs each kernel at once, on this thread, as compiled for the named layout.
class Launcher final : public arch::Launcher {
 public:
  Launcher(std::string_view layout, const arch::DeviceLimits& limits)
      : arch::Launcher(limits), layout_(layout) {}

  // Lets kernels touch this memory. Any access outside what is allowed fails the launch.
  void allow(const void* memory, size_t bytes, bool writable);

  bool is_capturing() const override { return false; }
  void copy_to_host(const void* source, void* host, size_t bytes) override;

 private:
  void* map(void* memory, size_t bytes) override;
  void start(std::string_view kernel, const arch::Grid& grid, const void* params,
             size_t params_bytes) override;
  void start_compiled(arch::KernelSource source, const arch::Grid& grid, const void* params) override;

  std::string_view layout_;
  std::vector<Region> regions_;
};

}  // namespace regard::emu
