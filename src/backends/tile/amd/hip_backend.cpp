#include <algorithm>

#include "arch/hip/code_objects.hpp"
#include "arch/hip/launcher.hpp"
#include "backends/gpu/decode/decode.hpp"
#include "backends/support_by_device.hpp"
#include "backends/tile/amd/instances.hpp"
#include "backends/tile/tile.hpp"
#include "backends/tile/tile_backend.hpp"

namespace regard {
namespace tile {
namespace {

constexpr Instance amd_instances[] = {REGARD_AMD_INSTANCES(REGARD_TILE_INSTANCE)};
static_assert(std::ranges::max(amd_instances, {}, &Instance::shared_bytes).shared_bytes <=
              hip::most_shared_bytes);

DeviceSupport support_of(int index) {
  if (index < 0 || index >= std::ssize(hip::devices())) return {.detail = hip::why_no_device(index)};
  const hip::DeviceInfo& device = hip::devices()[index];
  if (hip::code_object_for(device.architecture) == nullptr) {
    std::string built;
    for (const hip::CodeObject& code : hip::code_objects()) built += sentence(' ', code.architecture);
    return {.detail = sentence(device.name, " is ", device.architecture,
                               ", but REGARD_HIP_ARCHITECTURES had only", built)};
  }
  return {.usable = true,
          .experimental = true,
          .detail = sentence(device.name, " (", device.architecture, ")"),
          .variants = {gpu::decode::split_variant, gpu::decode::unsplit_variant}};
}

class HipTileBackend final : public TileBackend {
 public:
  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  void run(const Call& call, const Execution& execution) const override {
    hip::Launcher launcher(call.device.index, execution.stream);
    launch(call, execution, launcher);
  }

 private:
  arch::DeviceLimits limits(const Call& call) const override {
    return hip::devices()[call.device.index].limits;
  }

  std::span<const Instance> instances(const Call& /*call*/) const override { return amd_instances; }

  SupportByDevice support_{support_of};
};

}  // namespace
}  // namespace tile

const Backend& tile_hip_backend() {
  static const tile::HipTileBackend backend;
  return backend;
}

}  // namespace regard
