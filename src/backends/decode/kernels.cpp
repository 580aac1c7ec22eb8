#include "backends/decode/kernels.hpp"

#include "backends/decode/latent/launch.hpp"
#include "backends/gpu/merge.hpp"

namespace regard::decode {
namespace {

// Whether v is a view of k's first columns. A plan may run with other addresses, so each run asks again.
bool is_start_of_k(const Problem& problem) {
  const View& k = problem.k;
  const View& v = problem.v;
  return v.data == k.data && v.batch_stride == k.batch_stride && v.head_stride == k.head_stride &&
         v.row_stride == k.row_stride && problem.dim_v <= problem.dim;
}

// One kernel, with its schedule.
class Launch {
 public:
  Launch(const Problem& problem, Tiling tiling, int32_t queries_per_sweep, const arch::DeviceLimits& limits,
         Splitting splitting)
      : planned_(choose_schedule(problem, tiling, queries_per_sweep, limits, splitting)),
        name_(kernel_name(problem, tiling)),
        tiling_(tiling) {}

  Params bind(const gpu::Context& context) const {
    Params params = planned_;
    params.problem = context.call.problem;
    params.outputs = context.call.outputs;
    params.v_is_in_k = is_start_of_k(params.problem);
    take_parts(params, context.workspace);
    return params;
  }

  void queue(const gpu::Context& context, const Params& params) const {
    const int64_t blocks = int64_t{params.schedule.partitions} * params.head_tiles.value();
    const arch::Grid grid{blocks, tiling_.waves(), tiling_.shared_bytes(params.stages)};
    if (!tiling_.latent) {
      context.launcher.launch(name_, grid, params);
    } else if constexpr (REGARD_WITH_HOPPER != 0) {
      latent::launch(context.launcher, name_, grid, params);
    }
    gpu::merge_parts(context, params.parts);
  }

 private:
  Params planned_;
  std::string name_;
  Tiling tiling_;
};

// A run in which v is not a view of k falls back to the usual kernel.
gpu::Kernels plan_latent_kernel(const Problem& problem, int32_t queries_per_sweep,
                                const arch::DeviceLimits& limits, Splitting splitting) {
  return [latent = Launch(problem, latent_tiling, queries_per_sweep, limits, splitting),
          usual = Launch(problem, tiling_for(problem), queries_per_sweep, limits, splitting)](
             const gpu::Context& context) {
    const Params for_latent = latent.bind(context);
    const Params for_usual = usual.bind(context);
    for_latent.v_is_in_k ? latent.queue(context, for_latent) : usual.queue(context, for_usual);
  };
}

}  // namespace

bool is_addressable(const View& view, const Shape& shape) { return gpu::is_chunked(view, shape.columns); }

std::optional<Refusal> check_sizes(const Problem& problem, const arch::DeviceLimits& limits) {
  if (problem.batch == 0 || problem.heads == 0 || problem.heads > gpu::most_merged_heads) {
    return refuse("size", "it takes a batch and 1 to ", gpu::most_merged_heads, " heads, not ", problem.batch,
                  " and ", problem.heads);
  }
  const bool fits_wide =
      Tiling{largest_head_dim, problem.has_e4m3_cache()}.shared_bytes(2) <= limits.shared_bytes;
  return gpu::check_head_dims(problem, fits_wide ? largest_head_dim : 256);
}

std::string kernel_name(const Problem& problem, Tiling tiling) {
  return sentence("decode_", tiling.e4m3 ? "e4m3" : name_of(problem.result_type()), '_',
                  tiling.latent ? "latent" : sentence(tiling.dim), tiling.solo ? "_solo" : "");
}

gpu::Kernels plan_kernels(const Problem& problem, Tiling tiling, int32_t queries_per_sweep,
                          const arch::DeviceLimits& limits, Splitting splitting) {
  if (tiling.latent) return plan_latent_kernel(problem, queries_per_sweep, limits, splitting);
  return [launch = Launch(problem, tiling, queries_per_sweep, limits, splitting)](
             const gpu::Context& context) { launch.queue(context, launch.bind(context)); };
}

bool suits_latent_kernel(const Problem& problem) {
  const Tiling usual = tiling_for(problem);
  return usual.wide() && is_start_of_k(problem) &&
         int64_t{problem.group} * longest_queries(problem) > usual.rows();
}

}  // namespace regard::decode
