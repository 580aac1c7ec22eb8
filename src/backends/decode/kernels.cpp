#include "backends/decode/kernels.hpp"

namespace regard::decode {
namespace {

// A plan serves any addresses, so this is asked at each run.
bool is_start_of_k(const Problem& problem) {
  const View& k = problem.k;
  const View& v = problem.v;
  return v.data == k.data && v.batch_stride == k.batch_stride && v.head_stride == k.head_stride &&
         v.row_stride == k.row_stride && problem.dim_v <= problem.dim;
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

std::string kernel_name(const Problem& problem) {
  return sentence("decode_", problem.has_e4m3_cache() ? "e4m3" : name_of(problem.q.dtype), '_',
                  tiling_for(problem).dim);
}

gpu::Kernels plan_kernels(const Problem& problem, int32_t queries_per_sweep, const arch::DeviceLimits& limits,
                          Splitting splitting) {
  return [planned = choose_schedule(problem, queries_per_sweep, limits, splitting),
          name = kernel_name(problem), tiling = tiling_for(problem)](const gpu::Context& context) {
    Params params = planned;
    params.problem = context.call.problem;
    params.outputs = context.call.outputs;
    params.v_is_in_k = is_start_of_k(params.problem);
    take_parts(params, context.workspace);
    const int64_t blocks = int64_t{params.schedule.partitions} * params.head_tiles.value();
    context.launcher.launch(name, {blocks, block_waves, tiling.shared_bytes(params.stages)}, params);
    gpu::merge_parts(context, params.parts);
  };
}

}  // namespace regard::decode
