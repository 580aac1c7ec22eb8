#include "arch/cuda/code.hpp"
#include "arch/cuda/compiler/nvrtc.hpp"
#include "arch/cuda/launcher.hpp"
#include "backends/gpu/platform.hpp"

namespace regard::gpu {
namespace {

constexpr int built_architectures[] = {REGARD_CUDA_ARCHITECTURES};

DeviceSupport survey(int index) {
  if (index < 0 || index >= std::ssize(cuda::devices())) return {.detail = cuda::why_no_device(index)};
  const cuda::DeviceInfo& device = cuda::devices()[index];
  const std::string obstacle =
      cuda::why_no_code(built_architectures, device.architecture, {CUDART_VERSION, cuda::driver_version()});
  if (!obstacle.empty())
    return {.detail = sentence(device.name, " is sm_", device.architecture, ", ", obstacle)};
  return {.usable = true, .detail = device.name};
}

std::unique_ptr<arch::Launcher> launcher(const Call& call, const Execution& execution,
                                         size_t /*workspace_bytes*/) {
  return std::make_unique<cuda::Launcher>(call.device.index, execution.stream);
}

bool can_compile(int index) { return cuda::can_compile(cuda::devices()[index].architecture); }

bool has_warpgroups(int index) {
  return REGARD_WITH_HOPPER != 0 && cuda::devices()[index].architecture == 90;
}

}  // namespace

const Platform cuda_platform{survey, cuda::limits_of, launcher, can_compile, has_warpgroups};

}  // namespace regard::gpu
