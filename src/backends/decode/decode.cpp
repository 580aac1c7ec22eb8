#include "backends/decode/decode.hpp"

#include "backends/decode/append_kernel.hpp"
#include "backends/decode/kernels.hpp"
#include "backends/decode/mixed_batch.hpp"
#include "backends/gpu/support_by_device.hpp"
#include "base/environment.hpp"

namespace regard::decode {
namespace {

// Tests force the splitting with these. Both also keep to the usual tiling.
constexpr const char* split_variant = "split";
constexpr const char* unsplit_variant = "unsplit";

Splitting splitting_of(const Call& call) {
  if (call.variant == split_variant) return Splitting::always;
  return call.variant == unsplit_variant ? Splitting::never : Splitting::automatic;
}

// Under a short window, a tile of rows sees only a few tiles of keys, however long its request is. Decode
// suits that at any number of queries, since its small blocks share a multiprocessor and hide each other's
// latency.
bool is_short_window(const Problem& problem) {
  return problem.queries.ragged() && problem.may_have_cache() && !problem.deterministic &&
         has_short_window(problem);
}

// Under a short window, `hopper` is faster for each row of a prompt, but slower to start, and slower for each
// decode. This is where the two meet on an H200.
bool window_suits_hopper(const Problem& problem, const arch::DeviceLimits& limits) {
  const Tiling tiling = tiling_for(problem);
  if (tiling.dim > 128) return !tiling.wide();
  const double tokens = 1.0 * problem.queries.capacity * (problem.queries.packed() ? 1 : problem.batch);
  const double decodes = 1.0 * problem.batch * problem.kv_heads;
  return tokens * problem.heads / tiling.rows() > decodes + 4 * limits.multiprocessors;
}

// Whether to take more than `most_queries` because a prefill kernel would have only a few blocks, each with
// many keys. The limits are tight, since each head tile reads the keys again, and a mask or a bias would be
// read an element at a time.
bool is_short_prefill(const Problem& problem) {
  constexpr int32_t longest = 128;
  constexpr int32_t most_head_tiles = 32;
  constexpr int64_t least_keys = 2048;
  if (problem.deterministic || problem.queries.packed() || problem.mask.given() || problem.bias.given())
    return false;
  const int64_t queries = problem.queries.capacity;
  const double head_tiles =
      1.0 * problem.batch * problem.kv_heads *
      static_cast<double>(ceil_div<int64_t>(problem.group * queries, tiling_for(problem).rows()));
  return queries <= longest && head_tiles <= most_head_tiles && most_keys_seen(problem, 1) >= least_keys;
}

int32_t queries_per_sweep(const Problem& problem, Tiling tiling) {
  const int32_t longest = longest_queries(problem);
  if (tiling.solo) return lesser(longest, queries_in_a_tile(problem, tiling));
  return longest <= most_queries || is_short_prefill(problem) ? longest : queries_in_a_tile(problem, tiling);
}

class Decode final : public Backend {
 public:
  explicit Decode(const gpu::Platform& platform)
      : platform_(platform), support_(platform.survey, {split_variant, unsplit_variant}) {}

  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  Features features() const override { return decode::features; }

  std::optional<Refusal> check(const Call& call) const override {
    const Problem& problem = call.problem;
    const int32_t queries = longest_queries(problem);
    // An e4m3 cache stays here unless it has prompts, since no other kernel widens e4m3 as cheaply. A caller
    // who names this back end may also give packed queries of any length, which run slowly.
    const bool takes_more =
        is_short_prefill(problem) || (is_short_window(problem) && !is_better_on_hopper(call)) ||
        (problem.has_e4m3_cache() && !problem.deterministic && (call.named || !expects_prompts(problem))) ||
        (is_latent(call) && !problem.deterministic) || (call.named && problem.queries.packed());
    if (queries < 1 || (queries > most_queries && !takes_more))
      return refuse("size", "it is for 1 to ", most_queries, " queries a sequence, not ", queries);
    if (auto refusal = check_sizes(problem, platform_.limits(call.device.index))) return refusal;
    if (problem.deterministic && problem.queries.ragged()) {
      return refuse(
          "option",
          "with deterministic it takes no queries of varying length, since whether it takes them at all "
          "depends on the whole batch");
    }
    return gpu::check_alignment(call, is_addressable);
  }

  Plan plan(const Call& call) const override {
    const Problem& problem = call.problem;
    const arch::DeviceLimits limits = platform_.limits(call.device.index);
    const Tiling tiling = is_latent(call)        ? latent_tiling
                          : call.variant.empty() ? fastest_tiling(problem, limits)
                                                 : tiling_for(problem);
    return gpu::make_plan(
        platform_, call, kernel_name(problem, tiling), gpu::choose_copies(call, is_addressable),
        plan_kernels(problem, tiling, queries_per_sweep(problem, tiling), limits, splitting_of(call)));
  }

  bool append(const Append& append, regard_device device, const Execution& execution) const override {
    Call on_device;
    on_device.device = device;
    const std::unique_ptr<arch::Launcher> launcher = platform_.launcher(on_device, execution, 0);
    const AppendParams params(append, launcher->map_host_memory(execution.pending));
    launcher->launch("append_tokens", gpu::SmallKernel::grid_of_waves(params.waves()), params);
    if (!environment_flag("REGARD_CHECK") || launcher->is_capturing()) return true;
    IndexFault fault;
    launcher->copy_to_host(params.pending, &fault, sizeof fault);
    if (!fault) return true;
    *execution.pending = {};
    fail(REGARD_INVALID_VALUE, describe(fault));
  }

 private:
  bool is_better_on_hopper(const Call& call) const {
    return !call.named && platform_.has_warpgroups(call.device.index) &&
           window_suits_hopper(call.problem, platform_.limits(call.device.index));
  }

  bool is_latent(const Call& call) const {
    return platform_.has_warpgroups(call.device.index) && suits_latent_kernel(call.problem);
  }

  const gpu::Platform& platform_;
  gpu::SupportByDevice support_;
};

}  // namespace
}  // namespace regard::decode

std::unique_ptr<regard::Backend> regard::make_decode_backend(const gpu::Platform& platform) {
  return std::make_unique<decode::Decode>(platform);
}
