#include "backends/reference/reference.hpp"

#include "backends/reference/passes.hpp"

namespace regard {
namespace {

class ReferenceBackend final : public Backend {
 public:
  const DeviceSupport& support(int /*device_index*/) const override { return support_; }

  // Backward makes its own softmax over the keys that it is given, so it cannot take `partial_keys`.
  Features features() const override {
    using enum Feature;
    return {forward,       backward,      float32,       float16,      bfloat16,      scattered_segments,
            extreme_scale, mask,          bias,          alibi,        sinks,         lengths,
            packing,       segments,      pages,         causal,       window,        softcap,
            dropout,       determinism,   shift,         lse_gradient, bias_gradient, sink_gradient,
            drafts,        tangent,       second,        e4m3_cache,   max_scores,    e4m3_queries,
            blocks,        relative_bias, score_function};
  }

  Plan plan(const Call& planned) const override {
    return host_plan(sentence("unfused float64 ", name_of(planned.operation)),
                     [](const Call& call, int threads) {
                       if (call.operation == Operation::forward) {
                         reference::forward(call.problem, call.outputs, threads);
                       } else if (call.operation == Operation::tangent) {
                         reference::tangent(call.problem, call.tangents, threads);
                       } else {
                         reference::backward(call, threads);
                       }
                     });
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
