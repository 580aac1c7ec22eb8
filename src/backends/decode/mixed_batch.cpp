#include "backends/decode/mixed_batch.hpp"

#include "backends/decode/kernels.hpp"
#include "backends/decode/mixed_batch_kernels.hpp"

namespace regard::decode {
namespace {

constexpr int32_t page_size = MixedBatch::page_size;

// The fewest queries for which widening pays. Widening moves five times the bytes of one decode sweep, since
// each 8-bit element is read, written as 16 bits, and read again.
int32_t least_queries(const Problem& problem) { return 4 * queries_in_a_tile(problem); }

// The number of widened pages: enough for every possible prompt, up to a budget that goes by the GPU's size.
int32_t pages_for_prompts(const Problem& problem, const arch::DeviceLimits& limits) {
  constexpr int64_t bytes_per_multiprocessor = int64_t{2} << 20;
  const Side& queries = problem.queries;
  const int64_t prompts =
      queries.packed() ? lesser(problem.batch, queries.capacity / least_queries(problem)) : problem.batch;
  const int64_t keys = most_keys_seen(problem, queries.max_length);
  const int64_t page_bytes = int64_t{2} * page_size * problem.kv_heads * (problem.dim + problem.dim_v);
  return static_cast<int32_t>(
      clamped<int64_t>(prompts * (keys / page_size + 4), 1,
                       greater<int64_t>(limits.multiprocessors * bytes_per_multiprocessor / page_bytes, 1)));
}

void take_pages(MixedBatch& batch, int32_t pages, Workspace& workspace) {
  const Problem& problem = batch.problem;
  const auto take = [&](int32_t dim) {
    const int64_t head = int64_t{page_size} * dim;
    const int64_t page = head * problem.kv_heads;
    return MixedBatch::Widened{{workspace.take<uint16_t>(pages * page), page, head, dim, 1, problem.q.dtype},
                               Divisor(dim / Elements<uint16_t>::count)};
  };
  const int32_t entries = greater(ceil_div(problem.keys.max_length, page_size), 1);
  batch.k = take(problem.dim);
  batch.v = take(problem.dim_v);
  batch.table = workspace.take<int32_t>(int64_t{problem.batch} * entries);
  batch.paging = {{batch.table, entries, 1, DType::int32}, page_size, pages, entries};
  batch.pages_before = workspace.take<int32_t>(int64_t{problem.batch} + 1);
}

// Queues the kernels that sort the sequences into prompts and others, and widen the prompts' keys. With 0
// `pages`, nothing is widened.
MixedBatch divide(const gpu::Context& context, int32_t least_queries, int32_t pages) {
  const Problem& problem = context.call.problem;
  MixedBatch batch{.problem = problem,
                   .least_queries = least_queries,
                   .prompt_lengths = context.workspace.take<int32_t>(problem.batch),
                   .other_lengths = context.workspace.take<int32_t>(problem.batch)};
  if (pages > 0) take_pages(batch, pages, context.workspace);
  batch.blocks = lesser(int64_t{pages} * MixedBatch::pieces_per_page,
                        int64_t{context.launcher.limits().multiprocessors} * MixedBatch::widening_blocks);
  context.list_launcher.launch("choose_prompts", gpu::SmallKernel::grid(1), batch);
  context.launcher.launch("widen_pages", gpu::SmallKernel::grid(batch.blocks), batch);
  return batch;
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

gpu::Kernels plan_mixed_batch(const Problem& problem, const arch::DeviceLimits& limits,
                              gpu::Kernels for_prompts, bool widens) {
  // With `deterministic`, every sequence has buffers for a whole sweep, so a sweep of one query keeps the
  // workspace small.
  const int32_t sweep =
      problem.deterministic ? 1 : lesser(queries_in_a_tile(problem), widens ? INT32_MAX : most_queries);
  return [least = widens ? least_queries(problem) : sweep + 1,
          pages = widens ? pages_for_prompts(problem, limits) : 0, for_prompts = std::move(for_prompts),
          for_others = plan_kernels(problem, tiling_for(problem), sweep, limits)](const gpu::Context& whole) {
    // With widening, the choice of prompts depends on the keys' lengths, so it cannot be reused from an
    // earlier run.
    gpu::Context context{whole.call, whole.workspace, whole.launcher,
                         pages > 0 ? whole.launcher : whole.list_launcher};
    context.last_merge = whole.last_merge;
    const MixedBatch batch = divide(context, least, pages);
    Problem& share = context.call.problem;
    share.queries.lengths = {batch.other_lengths, 1, 0, DType::int32};
    for_others(context);
    share.queries.lengths.data = batch.prompt_lengths;
    if (pages > 0) {
      share.k = batch.k.view;
      share.v = batch.v.view;
      share.paging = batch.paging;
    }
    for_prompts(context);
  };
}

}  // namespace regard::decode
