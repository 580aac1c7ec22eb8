// The back end's interface: which devices and calls it takes, and which group of kernels plans each call.
#include "backends/hopper/hopper.hpp"

#include "backends/decode/kernels.hpp"
#include "backends/decode/mixed_batch.hpp"
#include "backends/gpu/plan.hpp"
#include "backends/gpu/score_function.hpp"
#include "backends/gpu/support_by_device.hpp"
#include "backends/hopper/eight_bit/eight_bit.hpp"
#include "backends/hopper/needs.hpp"
#include "backends/hopper/passes.hpp"
#include "backends/hopper/tangents/launch.hpp"
#include "semantics/views.hpp"

namespace regard::hopper {
namespace {

constexpr int largest_dim = 256;
// The kernels count tokens and tiles in int32, and may count up to a tile or a grid past the end.
constexpr int64_t largest_count = INT32_MAX - 4096;

DeviceSupport survey(int index) {
  if (index < 0 || index >= std::ssize(cuda::devices())) return {.detail = cuda::why_no_device(index)};
  const cuda::DeviceInfo& device = cuda::devices()[index];
  if (device.architecture != 90)
    return {.detail = sentence("it needs sm_90, but ", device.name, " is sm_", device.architecture)};
  if (!sm90::driver_takes_tensor_maps(index))
    return {.detail = "this driver rejects its tensor maps, whose axes overlap"};
  return gpu::cuda_platform.survey(index);  // for the small kernels that all GPU back ends share
}

// Whether the kernels can read the tensor in place. An e4m3 cache is read by `decode`'s kernels.
bool is_addressable(const View& view, const Shape& shape) {
  return view.dtype == DType::e4m3 ? decode::is_addressable(view, shape) : sm90::is_mappable(view);
}

// TMA can fetch a bias only if its rows are contiguous and aligned. Where batch entries or heads share a
// bias, one aligned copy is far cheaper than reading it an element at a time for each of them.
bool gains_by_aligned_bias(const Call& call) {
  const Problem& problem = call.problem;
  if (!problem.bias.given() || sm90::is_mappable(sm90::as_16_bits(problem.bias))) return false;
  const Shape stored = extent_of(argument_named("bias"), call);
  return problem.queries.capacity > gpu::few_queries &&
         int64_t{stored.batch} * stored.heads < int64_t{problem.batch} * problem.heads;
}

gpu::Copies copies_for(const Call& call) {
  return gpu::choose_copies(call, is_addressable, gains_by_aligned_bias(call));
}

std::optional<Refusal> check_tangents(const Call& call) {
  if (!call.variant.empty()) return refuse("variant", "it has none for ", name_of(call.operation));
  if (!tangents::features().includes(call.features))
    return refuse("option", "in ", name_of(call.operation),
                  " it takes only causal, window, lengths, packing and sinks");
  return gpu::check_head_dims(call.problem, tangents::largest_dim);
}

std::optional<Refusal> check_function(const Call& call) {
  const ScoreFunction& function = call.problem.score_function;
  if (!function.given()) return {};
  if (!gpu::cuda_platform.can_compile(call.device.index))
    return refuse("option", "it needs NVRTC for a score_function");
  const int instructions = gpu::instructions_per_score(function.nodes, function.size);
  if (instructions <= gpu::most_unrolled_instructions) return {};
  return refuse("option", "its score_function takes about ", instructions,
                " instructions a score, and above ", gpu::most_unrolled_instructions,
                " this would take too long to compile");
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

class Hopper final : public Backend {
 public:
  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }
  Features features() const override { return features_of(Family::general) | tangents::features(); }

  std::optional<Refusal> check(const Call& call) const override {
    if (auto refusal = gpu::check_head_dims(call.problem, largest_dim)) return refusal;
    if (auto refusal = gpu::check_alignment(call, is_addressable)) return refusal;
    if (auto refusal = check_size(call.problem)) return refusal;
    if (has_tangents(call.operation)) return check_tangents(call);
    if (eight_bit::is_chosen(call)) return eight_bit::check(call);
    if (auto refusal = check_function(call)) return refusal;
    if (call.problem.has_e4m3_cache()) {
      if (auto refusal = decode::check_widening(call, cuda::limits_of(call.device.index))) return refusal;
    }
    const Call copied = gpu::with_copies(call, copies_for(call));
    if (auto refusal = check_variant(copied)) return refusal;
    if (choose_kernels(copied, 1)) return {};
    return refuse("option", "it has no kernel for ",
                  call.problem.score_function.given() ? "score_function" : "relative_bias",
                  " with these head dims and other terms of the score");
  }

  Plan plan(const Call& call) const override {
    if (eight_bit::is_chosen(call)) return eight_bit::plan(call);
    const arch::DeviceLimits limits = cuda::limits_of(call.device.index);
    gpu::Copies copies = copies_for(call);
    if (has_tangents(call.operation)) {
      Plan plan = gpu::make_plan(gpu::cuda_platform, call, tangents::kernel_names(call), std::move(copies),
                                 tangents::launch_kernels);
      plan.writes_outputs = true;
      return plan;
    }
    const Choice choice = choose_kernels(gpu::with_copies(call, copies), limits.multiprocessors).value();
    const auto queue = call.operation == Operation::forward ? launch_forward : launch_backward;
    std::string name = describe(choice);
    gpu::Kernels kernels = [=](const gpu::Context& context) { queue(context, choice); };
    if (call.problem.has_e4m3_cache()) {
      name += " + " + decode::kernel_name(call.problem);
      kernels = decode::plan_mixed_batch(call.problem, limits, std::move(kernels), /*widens=*/true);
    }
    return gpu::make_plan(gpu::cuda_platform, call, std::move(name), std::move(copies), std::move(kernels));
  }

 private:
  gpu::SupportByDevice support_{survey, variant_names()};
};

}  // namespace
}  // namespace regard::hopper

const regard::Backend& regard::hopper_backend() {
  static const hopper::Hopper backend;
  return backend;
}
