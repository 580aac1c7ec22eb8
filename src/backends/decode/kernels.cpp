#include "backends/decode/kernels.hpp"

namespace regard::decode {

bool is_addressable(const View& view, const Shape& shape) { return gpu::is_chunked(view, shape.columns); }

std::optional<Refusal> check_sizes(const Problem& problem) {
  constexpr int32_t largest_dim = 256;
  if (problem.batch == 0 || problem.heads == 0 || problem.heads > gpu::most_merged_heads) {
    return refuse("size", "it takes a batch and 1 to ", gpu::most_merged_heads, " heads, not ", problem.batch,
                  " and ", problem.heads);
  }
  return gpu::check_head_dims(problem, largest_dim);
}

std::string kernel_name(const Problem& problem) {
  return sentence("decode_", name_of(problem.q.dtype), '_', tiling_for(problem).dim);
}

gpu::Kernels plan_kernels(const Problem& problem, int32_t queries_per_sweep, const arch::DeviceLimits& limits,
                          Splitting splitting) {
  return
      [planned = choose_schedule(problem, queries_per_sweep, limits, splitting), name = kernel_name(problem),
       stage_bytes = tiling_for(problem).stage_bytes()](const gpu::Context& context) {
        Params params = planned;
        params.problem = context.call.problem;
        params.outputs = context.call.outputs;
        take_parts(params, context.workspace);
        const int64_t blocks = int64_t{params.schedule.partitions} * params.head_tiles.value();
        context.launcher.launch(name, {blocks, block_waves, params.stages * stage_bytes}, params);
        gpu::merge_parts(context, params.parts);
      };
}

}  // namespace regard::decode
