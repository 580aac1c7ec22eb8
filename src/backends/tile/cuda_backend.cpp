#include "arch/cuda/launcher.hpp"
#include "arch/cuda/runtime.hpp"
#include "backends/support_by_device.hpp"
#include "backends/tile/tile.hpp"
#include "backends/tile/tile_backend.hpp"

namespace regard {
namespace {

constexpr int oldest_architecture = REGARD_OLDEST_CUDA_ARCHITECTURE;

DeviceSupport support_of(int index) {
  if (index < 0 || index >= std::ssize(cuda::devices())) return {.detail = cuda::why_no_device(index)};
  const cuda::DeviceInfo& device = cuda::devices()[index];
  if (device.architecture < oldest_architecture) {
    return {.detail = sentence("it needs sm_", oldest_architecture, " or later, but ", device.name, " is sm_",
                               device.architecture)};
  }
  return {.usable = true, .detail = device.name, .variants = tile::variants()};
}

class CudaTileBackend final : public tile::TileBackend {
 public:
  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  void run(const Call& call, const Execution& execution) const override {
    const cuda::DeviceScope device(call.device.index);
    cuda::Launcher launcher(call.device.index, execution.stream);
    launch(call, execution, launcher);
  }

 private:
  arch::DeviceLimits limits(const Call& call) const override { return cuda::limits_of(call.device.index); }
  std::span<const tile::Instance> instances(const Call& /*call*/) const override {
    return tile::mma_instances();
  }

  SupportByDevice support_{support_of};
};

}  // namespace

const Backend& tile_cuda_backend() {
  static const CudaTileBackend backend;
  return backend;
}

}  // namespace regard
