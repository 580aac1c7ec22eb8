#include "backends/tile/mixed_batch.hpp"

#include "backends/decode/kernels.hpp"
#include "backends/tile/route_kernel.hpp"

namespace regard::tile {

bool is_mixed_batch(const Call& call, const arch::DeviceLimits& limits) {
  const Problem& problem = call.problem;
  // With `deterministic`, capacities must not decide which kernel a sequence gets.
  const bool has_cache = problem.paging.given() || (!problem.deterministic && problem.may_have_cache());
  return problem.queries.ragged() && problem.queries.capacity > 0 && has_cache &&
         decode::features.includes(call.features) && !decode::check_sizes(problem, limits) &&
         gpu::is_chunked(problem.q, problem.dim) && gpu::is_chunked(problem.k, problem.dim) &&
         gpu::is_chunked(problem.v, problem.dim_v) && gpu::is_chunked(call.outputs.out, problem.dim_v);
}

gpu::Kernels plan_mixed_batch(const Problem& problem, const arch::DeviceLimits& limits,
                              gpu::Kernels for_long) {
  // Where splits are fixed, every sequence has buffers for this many queries.
  const int32_t most_short =
      problem.deterministic ? 1 : lesser(decode::queries_in_a_tile(problem), decode::most_queries);
  return [most_short, for_short = decode::plan_kernels(problem, most_short, limits),
          for_long = std::move(for_long)](const gpu::Context& context) {
    const Problem& whole = context.call.problem;
    const RouteParams params{whole.queries, whole.batch, most_short,
                             context.workspace.take<int32_t>(whole.batch),
                             context.workspace.take<int32_t>(whole.batch)};
    const int32_t waves = ceil_div(whole.batch, context.launcher.limits().wave_size);
    context.list_launcher.launch("route_sequences", gpu::SmallKernel::grid_of_waves(waves), params);
    gpu::Context share = context;
    share.call.problem.queries.lengths = {params.short_lengths, 1, 0, DType::int32};
    for_short(share);
    share.call.problem.queries.lengths.data = params.long_lengths;
    for_long(share);
  };
}

}  // namespace regard::tile
