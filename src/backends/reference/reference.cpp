#include "backends/reference/reference.hpp"

#include "backends/reference/passes.hpp"

namespace regard {
namespace {

class ReferenceBackend final : public Backend {
 public:
  const DeviceSupport& support(int /*device_index*/) const override { return support_; }
  std::optional<Refusal> check(const Call& /*call*/) const override { return std::nullopt; }
  size_t workspace_bytes(const Call& /*call*/) const override { return 0; }

  std::string kernel_name(const Call& call) const override {
    return call.pass == Pass::forward ? "unfused float64 forward" : "unfused float64 backward";
  }

  void run(const Call& call, const Execution& execution) const override {
    if (call.pass == Pass::forward) {
      reference::forward(call.problem, call.outputs, execution.threads);
    } else {
      reference::backward(call.problem, call.gradients, execution.threads);
    }
  }

 private:
  DeviceSupport support_{.usable = true, .detail = "any CPU, in float64"};
};

}  // namespace

const Backend& reference_backend() {
  static const ReferenceBackend backend;
  return backend;
}

}  // namespace regard
