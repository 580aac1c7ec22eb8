#include "backends/cudnn/cudnn.hpp"

#include "arch/cuda/runtime.hpp"
#include "backends/cudnn/library.hpp"
#include "backends/cudnn/limits.hpp"
#include "backends/cudnn/translation.hpp"
#include "backends/support_by_device.hpp"

namespace regard {
namespace {

DeviceSupport survey(int index) {
  if (index >= std::ssize(cuda::devices())) return {.detail = cuda::why_no_device(index)};
  const cuda::DeviceInfo& device = cuda::devices()[index];
  if (device.architecture < 80) {
    return {.detail = sentence(device.name, " is sm_", device.architecture, ", but it needs sm_80 or later")};
  }
  const cudnn::Library& library = cudnn::library();
  if (library.handle == nullptr) return {.detail = library.detail};
  return {.usable = true, .detail = sentence(device.name, ", ", library.detail)};
}

class CudnnBackend final : public Backend {
 public:
  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  std::optional<Refusal> check(const Call& call) const override {
    if (auto refusal = cudnn::check_limits(call)) return refusal;
    if (auto reason = cudnn::why_unsupported(cudnn::Translation(call).spec())) {
      return refuse("cudnn", "cuDNN declines: ", *reason);
    }
    return std::nullopt;
  }

  std::string kernel_name(const Call& call) const override {
    return sentence(cudnn::library().detail, call.pass == Pass::forward ? " sdpa forward" : " sdpa backward");
  }

  size_t workspace_bytes(const Call& call) const override {
    return cudnn::Translation(call).workspace_bytes();
  }

  void run(const Call& call, const Execution& execution) const override {
    cudnn::Translation(call, execution.workspace).run(execution.stream);
  }

 private:
  SupportByDevice support_{survey};
};

}  // namespace

const Backend& cudnn_backend() {
  static const CudnnBackend backend;
  return backend;
}

}  // namespace regard
