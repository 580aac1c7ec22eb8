#include <map>
#include <mutex>

#include "arch/cuda/launcher.hpp"
#include "arch/cuda/runtime.hpp"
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
  regard_device_type device_type() const override { return REGARD_DEVICE_CUDA; }

  const DeviceSupport& support(int device_index) const override {
    const std::scoped_lock lock(mutex_);
    const auto known = support_.find(device_index);
    return known != support_.end() ? known->second : support_[device_index] = support_of(device_index);
  }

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

  mutable std::mutex mutex_;
  mutable std::map<int, DeviceSupport> support_;
};

}  // namespace

const Backend& tile_cuda_backend() {
  static const CudaTileBackend backend;
  return backend;
}

}  // namespace regard
