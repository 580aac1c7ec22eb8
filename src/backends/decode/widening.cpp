#include "backends/decode/widening.hpp"

#include "backends/decode/kernels.hpp"
#include "backends/decode/widening_kernels.hpp"

namespace regard::decode {
namespace {

constexpr int32_t page_size = WideningParams::page_size;

// Widening moves five times the bytes that one sweep of the decode kernel does.
int32_t least_queries(const Problem& problem) { return 4 * queries_in_a_tile(problem); }

int32_t pages_for_prompts(const Problem& problem, const arch::DeviceLimits& limits) {
  constexpr int64_t bytes_per_multiprocessor = int64_t{2} << 20;
  const Side& queries = problem.queries;
  const int64_t prompts =
      queries.packed() ? lesser(problem.batch, queries.capacity / least_queries(problem)) : problem.batch;
  const int64_t keys =
      lesser<int64_t>(problem.keys.max_length, problem.band.left + problem.band.right + queries.max_length);
  const int64_t page_bytes = int64_t{2} * page_size * problem.kv_heads * (problem.dim + problem.dim_v);
  return static_cast<int32_t>(
      clamped<int64_t>(prompts * (keys / page_size + 4), 1,
                       greater<int64_t>(limits.multiprocessors * bytes_per_multiprocessor / page_bytes, 1)));
}

WideningParams take_pages(const Problem& problem, int32_t pages, Workspace& workspace) {
  const auto take = [&](int32_t dim) {
    const int64_t head = int64_t{page_size} * dim;
    const int64_t page = head * problem.kv_heads;
    return View{workspace.take<uint16_t>(pages * page), page, head, dim, 1, problem.q.dtype};
  };
  const int32_t entries = greater(ceil_div(problem.keys.max_length, page_size), 1);
  auto* table = workspace.take<int32_t>(int64_t{problem.batch} * entries);
  return {.problem = problem,
          .least_queries = least_queries(problem),
          .k = take(problem.dim),
          .v = take(problem.dim_v),
          .paging = {{table, entries, 1, DType::int32}, page_size, pages, entries},
          .table = table,
          .pages_before = workspace.take<int32_t>(int64_t{problem.batch} + 1),
          .prompt_lengths = workspace.take<int32_t>(problem.batch),
          .other_lengths = workspace.take<int32_t>(problem.batch)};
}

}  // namespace

bool expects_prompts(const Problem& problem) {
  return !tiling_for(problem).wide() && longest_queries(problem) >= least_queries(problem);
}

std::optional<Refusal> check_widening(const Call& call, const arch::DeviceLimits& limits) {
  if (call.problem.deterministic || !features.includes(call.features))
    return refuse("option", "with k and v in e4m3 it takes no deterministic, dropout or segment ids");
  return check_sizes(call.problem, limits);
}

gpu::Kernels plan_widening(const Problem& problem, const arch::DeviceLimits& limits,
                           gpu::Kernels for_prompts) {
  return
      [pages = pages_for_prompts(problem, limits), for_prompts = std::move(for_prompts),
       for_others = plan_kernels(problem, queries_in_a_tile(problem), limits)](const gpu::Context& context) {
        const WideningParams params = take_pages(context.call.problem, pages, context.workspace);
        context.launcher.launch("choose_prompts", gpu::SmallKernel::grid(1), params);
        context.launcher.launch("widen_pages", gpu::SmallKernel::grid(params.blocks()), params);

        // Which sequences are prompts depends on their keys, so no work list lasts.
        gpu::Context share{context.call, context.workspace, context.launcher, context.launcher};
        Problem& shared = share.call.problem;
        shared.queries.lengths = {params.other_lengths, 1, 0, DType::int32};
        for_others(share);
        shared.queries.lengths.data = params.prompt_lengths;
        shared.k = params.k;
        shared.v = params.v;
        shared.paging = params.paging;
        for_prompts(share);
      };
}

}  // namespace regard::decode
