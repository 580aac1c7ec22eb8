#include "arch/hip/code_objects.hpp"
#include "arch/hip/launcher.hpp"
#include "backends/gpu/platform.hpp"

namespace regard::gpu {
namespace {

DeviceSupport survey(int index) {
  if (index < 0 || index >= std::ssize(hip::devices())) return {.detail = hip::why_no_device(index)};
  const hip::DeviceInfo& device = hip::devices()[index];
  if (hip::code_object_for(device.architecture) == nullptr) {
    return {.detail =
                sentence(device.name, " is ", device.architecture, ", but REGARD_HIP_ARCHITECTURES had only ",
                         joined(hip::code_objects(), " ", &hip::CodeObject::architecture))};
  }
  return {
      .usable = true, .experimental = true, .detail = sentence(device.name, " (", device.architecture, ")")};
}

arch::DeviceLimits limits(int index) { return hip::devices()[index].limits; }

std::unique_ptr<arch::Launcher> launcher(const Call& call, const Execution& execution,
                                         size_t /*workspace_bytes*/) {
  return std::make_unique<hip::Launcher>(call.device.index, execution.stream);
}

}  // namespace

const Platform hip_platform{survey, limits, launcher};

}  // namespace regard::gpu
