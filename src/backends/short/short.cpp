#include "backends/short/short.hpp"

#include "backends/gpu/elements.hpp"
#include "backends/gpu/plan.hpp"
#include "backends/gpu/support_by_device.hpp"
#include "backends/short/launch.hpp"
#include "backends/short/schedule.hpp"

namespace regard::short_keys {
namespace {

constexpr const char* coarsest_variant = "coarsest";
constexpr const char* finest_variant = "finest";

// Leaves room in 32 bits for a step or a grid beyond the end.
constexpr int32_t largest_count = 1 << 30;

bool is_addressable(const View& view, const Shape& shape) { return gpu::is_chunked(view, shape.columns); }

bool is_backward(const Call& call) { return call.operation == Operation::backward; }

// In backward, each tile of keys has a wave.
int32_t most_keys(const Call& call) {
  constexpr int32_t in_forward = 512;
  return is_backward(call) ? resident_waves(true, padded_dim(call.problem)) * side : in_forward;
}

std::optional<Refusal> check_sizes(const Call& call) {
  const Problem& problem = call.problem;
  if (auto refusal = gpu::check_head_dims(problem, largest_dim)) return refusal;
  if (problem.keys.capacity < 1 || problem.keys.capacity > most_keys(call))
    return refuse("size", "it is for 1 to ", most_keys(call), " keys here, not ", problem.keys.capacity);
  const double rows = 1.0 * problem.batch * problem.heads * problem.queries.capacity;
  if (rows < 1 || rows > largest_count)
    return refuse("size", "it takes 1 to ", largest_count, " queries over all heads, not ", rows);
  return {};
}

std::optional<Refusal> check_bias_gradient(const Call& call) {
  if (!call.gradients.dbias.given()) return {};
  const Shape& bias = call.gradients.bias_shape;
  const bool is_shared_table = bias.batch == 1 && bias.rows == call.problem.queries.capacity &&
                               bias.columns == call.problem.keys.capacity;
  if (is_shared_table && count_of(bias) <= largest_count) return {};
  return refuse("option", "it gives dbias for a bias of shape [1, heads or 1, queries, keys] with up to ",
                largest_count, " elements, not [", bias.batch, ", ", bias.heads, ", ", bias.rows, ", ",
                bias.columns, "]");
}

// Above these numbers of keys, `hopper` is as fast on an H200. Each array is for padded head dims 32, 64, 96
// and 128.
int32_t most_keys_that_pay(const Call& call) {
  constexpr int32_t in_forward[] = {256, 160, 96, 96};
  constexpr int32_t in_backward[] = {256, 208, 112, 112};
  constexpr int32_t in_backward_with_table[] = {144, 96, 64, 64};
  constexpr int32_t with_table_of_each_sequence[] = {112, 112, 64, 64};
  constexpr int32_t many_queries = 256;
  constexpr int32_t in_backward_of_many_queries = 64;

  const Problem& problem = call.problem;
  const int dim = padded_dim(problem) / dim_unit - 1;
  if (!has_table(problem)) {
    if (!is_backward(call)) return in_forward[dim];
    return problem.queries.capacity > many_queries ? in_backward_of_many_queries : in_backward[dim];
  }
  const int32_t most = is_backward(call) ? in_backward_with_table[dim] : in_forward[dim];
  // Any table counts as shared in a batch of one. A deterministic forward ignores that, or its kernel would
  // depend on the batch's size.
  const bool shared = table_is_shared(problem) && (is_backward(call) || !problem.deterministic);
  return shared ? most : lesser(most, with_table_of_each_sequence[dim]);
}

// Refuses what the next back end does better.
std::optional<Refusal> check_worth(const Call& call) {
  const Problem& problem = call.problem;
  if (const int32_t most = most_keys_that_pay(call); problem.keys.capacity > most)
    return refuse("size", "unless it is named it takes up to ", most, " keys here, not ",
                  problem.keys.capacity);
  if (is_backward(call)) return {};
  if (problem.queries.capacity <= gpu::few_queries && problem.may_have_cache()) {
    return refuse("size", "it leaves up to ", gpu::few_queries,
                  " queries with twice as many keys to decode, and these are ", problem.queries.capacity,
                  " and ", problem.keys.capacity);
  }
  if (problem.deterministic && problem.has_indices()) {
    return refuse(
        "option",
        "with deterministic it takes no lengths, since whether it takes a sequence at all depends on "
        "the room that it has");
  }
  return {};
}

class Short final : public Backend {
 public:
  explicit Short(const gpu::Platform& platform)
      : platform_(platform), support_(platform.survey, {coarsest_variant, finest_variant}) {}

  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  Features features() const override {
    using enum Feature;
    return {forward, backward, float16,     bfloat16, mask,         bias,       sinks,        lengths,
            causal,  window,   determinism, shift,    partial_keys, max_scores, lse_gradient, bias_gradient};
  }

  std::optional<Refusal> check(const Call& call) const override {
    if (auto refusal = check_sizes(call)) return refusal;
    if (auto refusal = check_bias_gradient(call)) return refusal;
    if (auto refusal = gpu::check_alignment(call, is_addressable)) return refusal;
    if (!schedule_for(call)) {
      return refuse("size", "its tiles of ", call.problem.keys.capacity, " keys and ",
                    call.problem.queries.capacity, " queries need more than the ",
                    platform_.limits(call.device.index).shared_bytes, " bytes of shared memory");
    }
    return call.named ? std::nullopt : check_worth(call);
  }

  Plan plan(const Call& call) const override {
    const Schedule schedule = *schedule_for(call);
    const std::string kernel = kernel_name(call, schedule);
    // Another back end may run the other pass, and both must round a huge score alike. `tile` rounds the
    // scaled product before it adds the bias, and `hopper` fuses the two.
    const bool scales_first = !platform_.has_warpgroups(call.device.index);
    return gpu::make_plan(
        platform_, call, kernel, gpu::choose_copies(call, is_addressable),
        [=](const gpu::Context& context) { launch(context, kernel, schedule, scales_first); });
  }

 private:
  std::optional<Schedule> schedule_for(const Call& call) const {
    const Division division = call.variant == coarsest_variant ? Division::coarsest
                              : call.variant == finest_variant ? Division::finest
                                                               : Division::automatic;
    return choose_schedule({call.problem, is_backward(call), call.gradients.dbias.given()},
                           platform_.limits(call.device.index), division);
  }

  const gpu::Platform& platform_;
  gpu::SupportByDevice support_;
};

}  // namespace
}  // namespace regard::short_keys

std::unique_ptr<regard::Backend> regard::make_short_backend(const gpu::Platform& platform) {
  return std::make_unique<short_keys::Short>(platform);
}
