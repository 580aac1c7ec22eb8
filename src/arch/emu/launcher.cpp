#include "arch/emu/launcher.hpp"

#include <cstring>
#include <map>
#include <utility>

#include "base/error.hpp"

namespace regard::emu {
namespace {

using LayoutAndName = std::pair<std::string_view, std::string_view>;

std::map<LayoutAndName, Kernel>& kernels() {
  static std::map<LayoutAndName, Kernel> known;
  return known;
}

}  // namespace

bool add_kernel(std::string_view layout, std::string_view name, const Kernel& kernel) noexcept {
  return kernels().emplace(LayoutAndName{layout, name}, kernel).second;
}

const Kernel* find_kernel(std::string_view layout, std::string_view name) {
  const auto found = kernels().find({layout, name});
  return found != kernels().end() ? &found->second : nullptr;
}

void Launcher::allow(const void* memory, size_t bytes, bool writable) {
  const auto* begin = static_cast<const std::byte*>(memory);
  if (bytes != 0) regions_.push_back({begin, begin + bytes, writable});
}

void Launcher::start_compiled(arch::KernelSource /*source*/, const arch::Grid& /*grid*/,
                              const void* /*params*/) {
  fail(REGARD_INTERNAL_ERROR, "no kernel is compiled at run time for the emulator");
}

void Launcher::copy_to_host(const void* source, void* host, size_t bytes) {
  std::memcpy(host, source, bytes);
}

void* Launcher::map(void* memory, size_t bytes) {
  allow(memory, bytes, true);
  return memory;
}

void Launcher::start(std::string_view kernel, const arch::Grid& grid, const void* params,
                     size_t params_bytes) {
  const Kernel* found = find_kernel(layout_, kernel);
  if (found == nullptr || found->params_bytes != params_bytes || found->waves < grid.waves) {
    fail(REGARD_INTERNAL_ERROR, "no emulated kernel ", kernel, " has the layout ", layout_, ", ", grid.waves,
         " waves and ", params_bytes, " bytes of parameters");
  }
  if (grid.shared_bytes > limits().shared_bytes) {
    fail(REGARD_DEVICE_ERROR, "the kernel ", kernel, " needs ", grid.shared_bytes,
         " bytes of shared memory, and the emulated device has ", limits().shared_bytes);
  }
  run({kernel, found->body, params, grid, limits().wave_size, regions_});
}

}  // namespace regard::emu
