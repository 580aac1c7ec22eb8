#include "backends/hopper/hopper.hpp"

#include <utility>

#include "arch/cuda/launcher.hpp"
#include "backends/gpu/decode/decode.hpp"
#include "backends/gpu/prepasses.hpp"
#include "backends/hopper/passes.hpp"
#include "backends/support_by_device.hpp"

namespace regard::hopper {
namespace {

namespace decode = gpu::decode;

constexpr int largest_dim = 256;
// Leaves room for a tile or a grid beyond the end.
constexpr int64_t largest_count = INT32_MAX - 4096;

DeviceSupport survey(int index) {
  if (index < 0 || std::cmp_greater_equal(index, cuda::devices().size()))
    return {.detail = cuda::why_no_device(index)};
  const cuda::DeviceInfo& device = cuda::devices()[index];
  if (device.architecture != 90)
    return {.detail = sentence("it needs sm_90, but ", device.name, " is sm_", device.architecture)};
  std::vector<std::string> variants = variant_names();
  variants.insert(variants.end(), {decode::split_variant, decode::unsplit_variant});
  return {.usable = true, .detail = device.name, .variants = variants};
}

std::optional<Refusal> check_alignment(const Call& call) {
  const std::pair<const char*, const View&> tensors[] = {
      {"q", call.problem.q},     {"k", call.problem.k},         {"v", call.problem.v},
      {"out", call.outputs.out}, {"dout", call.gradients.dout}, {"dq", call.gradients.dq},
      {"dk", call.gradients.dk}, {"dv", call.gradients.dv}};
  for (const auto& [name, view] : tensors) {
    if (!view.given() || sm90::is_mappable(view)) continue;
    return refuse("alignment", "rows must be contiguous and start on multiples of 16 bytes, but ", name,
                  " starts ", reinterpret_cast<uintptr_t>(view.data) % 16, " bytes past one, with strides ",
                  view.batch_stride, " (batch), ", view.head_stride, " (head), ", view.row_stride,
                  " (token) and ", view.column_stride, " (dim)");
  }
  return {};
}

std::optional<Refusal> check_size(const Problem& problem) {
  for (const Side* side : {&problem.queries, &problem.keys}) {
    const double tiles =
        static_cast<double>(most_tiles(*side, problem.batch, 32)) * greater(problem.heads, problem.kv_heads);
    if (side->capacity > largest_count || tiles > largest_count) {
      return refuse("size", "it takes up to ", largest_count, " tokens and tiles, not ", side->capacity,
                    " and ", tiles);
    }
  }
  return {};
}

Choice kernels_for(const Call& call) {
  return choose_kernels(call, cuda::devices()[call.device.index].multiprocessors);
}

void run_call(const Call& call, Workspace& workspace, Stream stream, arch::Launcher& shared) {
  if (decode::takes(call))
    return decode::run(call.problem, call.outputs, workspace, shared, decode::splitting_of(call));
  const gpu::SegmentTokens segments = gpu::resolve_segments(call.problem, workspace, shared);
  const Context context{call,         cuda::devices()[call.device.index], workspace, stream, segments.queries,
                        segments.keys};
  (call.pass == Pass::forward ? run_forward : run_backward)(context, kernels_for(call), shared);
}

class Hopper final : public Backend {
 public:
  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  std::optional<Refusal> check(const Call& call) const override {
    const Problem& problem = call.problem;
    if (problem.q.dtype == DType::float32)
      return refuse("dtype", "it takes float16 and bfloat16, not float32");
    for (const int32_t dim : {problem.dim, problem.dim_v}) {
      if (dim > largest_dim || dim % 8 != 0) {
        return refuse("head_dim", "head dims must be multiples of 8 up to ", largest_dim, ", not ", dim);
      }
    }
    if (auto refusal = check_alignment(call)) return refusal;
    if (auto refusal = check_size(problem)) return refusal;
    if (auto refusal = decode::check_variant(call)) return refusal;
    return check_variant(call);
  }

  std::string kernel_name(const Call& call) const override {
    return decode::takes(call) ? decode::kernel_name(call.problem) : describe(kernels_for(call));
  }

  size_t workspace_bytes(const Call& call) const override {
    Workspace workspace;
    arch::DryRun shared(cuda::limits_of(call.device.index));
    run_call(call, workspace, Stream(), shared);
    return workspace.bytes_needed();
  }

  void run(const Call& call, const Execution& execution) const override {
    const cuda::DeviceScope scope(call.device.index);
    Workspace workspace(execution.workspace);
    cuda::Launcher shared(call.device.index, execution.stream);
    run_call(call, workspace, Stream(execution.stream), shared);
  }

 private:
  SupportByDevice support_{survey};
};

}  // namespace
}  // namespace regard::hopper

const regard::Backend& regard::hopper_backend() {
  static const hopper::Hopper backend;
  return backend;
}
