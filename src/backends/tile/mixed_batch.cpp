#include "backends/tile/mixed_batch.hpp"

#include "backends/decode/kernels.hpp"
#include "backends/decode/mixed_batch.hpp"

namespace regard::tile {

bool widens(const Call& call, const arch::DeviceLimits& limits) {
  const Problem& problem = call.problem;
  return problem.has_e4m3_cache() && decode::expects_prompts(problem) &&
         !decode::check_widening(call, limits);
}

bool is_mixed_batch(const Call& call, const arch::DeviceLimits& limits) {
  const Problem& problem = call.problem;
  // With `deterministic`, capacities must not decide which kernel a sequence gets.
  const bool has_cache = problem.paging.given() || (!problem.deterministic && problem.may_have_cache());
  const bool is_mixed = problem.queries.ragged() && problem.queries.capacity > 0 && has_cache;
  return (is_mixed || widens(call, limits)) && decode::features.includes(call.features) &&
         !decode::check_sizes(problem, limits) && gpu::is_chunked(problem.q, problem.dim) &&
         gpu::is_chunked(problem.k, problem.dim) && gpu::is_chunked(problem.v, problem.dim_v) &&
         gpu::is_chunked(call.outputs.out, problem.dim_v);
}

}  // namespace regard::tile
