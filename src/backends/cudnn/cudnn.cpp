#include "backends/cudnn/cudnn.hpp"

#include "arch/cuda/launcher.hpp"
#include "backends/cudnn/library.hpp"
#include "backends/cudnn/limits.hpp"
#include "backends/cudnn/translation.hpp"
#include "backends/gpu/plan.hpp"
#include "backends/gpu/support_by_device.hpp"

namespace regard {
namespace {

DeviceSupport survey(int index) {
  DeviceSupport device = gpu::cuda_platform.survey(index);
  if (!device.usable) return device;
  const cudnn::Library& library = cudnn::library();
  if (library.handle == nullptr) return {.detail = library.detail};
  return {.usable = true, .detail = sentence(device.detail, ", ", library.detail)};
}

class CudnnBackend final : public Backend {
 public:
  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  Features features() const override { return cudnn::features; }

  std::optional<Refusal> check(const Call& call) const override {
    if (auto refusal = cudnn::check_limits(call)) return refusal;
    const Call copied = gpu::with_copies(call, cudnn::copies_for(call));
    Workspace unused;
    if (auto reason = cudnn::why_unsupported(cudnn::Translation(copied, unused).spec()))
      return refuse("cudnn", "cuDNN declines: ", *reason);
    return std::nullopt;
  }

  Plan plan(const Call& call) const override {
    const auto kernels = [](const gpu::Context& context) {
      const cudnn::Translation translation(context.call, context.workspace);
      void* memory =
          context.workspace.take<std::byte>(static_cast<int64_t>(cudnn::workspace_bytes(translation.spec())));
      if (const auto* live = dynamic_cast<cuda::Launcher*>(&context.launcher))
        translation.run(memory, live->stream());
    };
    return gpu::make_plan(gpu::cuda_platform, call,
                          sentence(cudnn::library().detail, " sdpa ", name_of(call.operation)),
                          cudnn::copies_for(call), kernels);
  }

 private:
  gpu::SupportByDevice support_{survey};
};

}  // namespace

const Backend& cudnn_backend() {
  static const CudnnBackend backend;
  return backend;
}

}  // namespace regard
