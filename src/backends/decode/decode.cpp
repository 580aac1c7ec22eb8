#include "backends/decode/decode.hpp"

#include "backends/decode/plan.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/plan.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "backends/gpu/support_by_device.hpp"

namespace regard::decode {
namespace {

constexpr int32_t largest_dim = 256;
constexpr int32_t most_heads = 1 << 20;  // so that the chunks of a sweep's output can be counted in int32

// Tests force the splitting with these.
constexpr const char* split_variant = "split";
constexpr const char* unsplit_variant = "unsplit";

Splitting splitting_of(const Call& call) {
  if (call.variant == split_variant) return Splitting::always;
  return call.variant == unsplit_variant ? Splitting::never : Splitting::automatic;
}

bool is_addressable(const View& view, const Shape& shape) { return gpu::is_chunked(view, shape.columns); }

// More queries come here only where an ordinary kernel would walk a long way with a few blocks. Each head
// tile reads the keys again, and a mask or a bias is read an element at a time.
bool is_short_prefill(const Problem& problem) {
  constexpr int32_t longest = 128;
  constexpr int32_t most_head_tiles = 32;
  constexpr int64_t least_keys = 2048;
  if (problem.deterministic || problem.queries.packed() || problem.mask.given() || problem.bias.given())
    return false;
  const int64_t queries = problem.queries.capacity;
  const double head_tiles = 1.0 * problem.batch * problem.kv_heads *
                            static_cast<double>(ceil_div<int64_t>(problem.group * queries, tile_rows));
  return queries <= longest && head_tiles <= most_head_tiles &&
         lesser<int64_t>(problem.keys.max_length, problem.band.left + problem.band.right) >= least_keys;
}

class Decode final : public Backend {
 public:
  explicit Decode(const gpu::Platform& platform)
      : platform_(platform), support_(platform.survey, {split_variant, unsplit_variant}) {}

  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }

  Features features() const override {
    using enum Feature;
    return {forward, float16, bfloat16, extreme_scale, mask,    bias,        alibi, sinks,       lengths,
            packing, pages,   causal,   window,        softcap, determinism, shift, partial_keys};
  }

  std::optional<Refusal> check(const Call& call) const override {
    const Problem& problem = call.problem;
    const int32_t queries = queries_per_sweep(problem);
    if (queries < 1 || (queries > most_queries && !is_short_prefill(problem)))
      return refuse("size", "it is for 1 to ", most_queries, " queries a sequence, not ", queries);
    if (problem.batch == 0 || problem.heads == 0 || problem.heads > most_heads)
      return refuse("size", "it takes a batch and 1 to ", most_heads, " heads, not ", problem.batch, " and ",
                    problem.heads);
    if (auto refusal = gpu::check_head_dims(problem, largest_dim)) return refusal;
    if (problem.deterministic && problem.queries.packed()) {
      return refuse("option",
                    "with deterministic it takes no packed queries, since whether it takes them at all "
                    "depends on the whole batch");
    }
    return gpu::check_alignment(call, is_addressable);
  }

  Plan plan(const Call& call) const override {
    const Tiling tiling = tiling_for(call.problem);
    const char* type = name_of(call.problem.q.dtype);
    const std::string attend = sentence("decode_", type, '_', tiling.dim);
    const Params planned =
        choose_schedule(call.problem, platform_.limits(call.device.index), splitting_of(call));
    const auto kernels = [=, merge = sentence("decode_merge_", type)](const gpu::Context& context) {
      Params params = planned;
      params.problem = context.call.problem;
      params.outputs = context.call.outputs;
      params.parts = take_parts(params, context.workspace);
      const int64_t blocks = int64_t{params.schedule.partitions} * params.head_tiles.value();
      context.launcher.launch(attend, {blocks, block_waves, params.stages * tiling.stage_bytes()}, params);
      context.launcher.launch(
          merge, SmallKernel::grid(int64_t{params.parts.join_count} * params.blocks_per_join.value()),
          params);
    };
    return gpu::make_plan(platform_, call, attend, gpu::choose_copies(call, is_addressable), kernels);
  }

 private:
  const gpu::Platform& platform_;
  gpu::SupportByDevice support_;
};

}  // namespace
}  // namespace regard::decode

std::unique_ptr<regard::Backend> regard::make_decode_backend(const gpu::Platform& platform) {
  return std::make_unique<decode::Decode>(platform);
}
