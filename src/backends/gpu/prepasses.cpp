#include "backends/gpu/prepasses.hpp"

#include <algorithm>

#include "backends/gpu/padding_kernel.hpp"
#include "backends/gpu/query_terms_kernel.hpp"
#include "backends/gpu/segment_kernels.hpp"
#include "backends/gpu/sink_kernels.hpp"

namespace regard::gpu {
namespace {

// The size of the batch axis of a side's tensors.
int64_t entries_of(const Problem& problem, const Side& side) { return side.packed() ? 1 : problem.batch; }

PaddedResult zeros(const View& view, int32_t columns) {
  return {view, columns, 0, is_chunked(view, columns)};
}

void pad(const Problem& problem, const PaddingParams& params, arch::Launcher& launcher) {
  const auto given = [](const PaddedResult& result) { return result.view.given(); };
  if (!params.side.ragged() || params.heads == 0 || std::ranges::none_of(params.results, given)) return;
  const int64_t blocks =
      entries_of(problem, params.side) * ceil_div(params.side.capacity, launcher.limits().wave_size);
  launcher.launch("write_padding", SmallKernel::grid(blocks), params);
}

}  // namespace

SegmentTokens resolve_segments(const Problem& problem, Workspace& workspace, arch::Launcher& launcher) {
  if (!problem.segmented()) return {};
  const int64_t batch = problem.batch;
  const int64_t tokens = int64_t{problem.queries.max_length} + problem.keys.max_length;
  const int64_t threads = int64_t{SmallKernel::waves} * launcher.limits().wave_size;
  const auto slots = static_cast<int32_t>(lesser<int64_t>(tokens + tokens / 4 + 1, INT32_MAX));
  const SegmentParams params{
      .problem = problem,
      .table = workspace.take<SegmentSlot>(batch * slots),
      .slots = slots,
      .blocks_per_entry = static_cast<int32_t>(ceil_div(tokens, threads)),
      .queries = workspace.take<SegmentToken>(batch * problem.queries.max_length),
      .keys = workspace.take<SegmentToken>(batch * problem.keys.max_length),
  };
  const arch::Grid grid = SmallKernel::grid(batch * params.blocks_per_entry);
  launcher.zero(params.table, batch * slots * sizeof(SegmentSlot));
  launcher.launch("find_runs", grid, params);
  launcher.launch("resolve_tokens", grid, params);
  return {params.queries, params.keys};
}

void pad_outputs(const Problem& problem, const Outputs& outputs, arch::Launcher& launcher) {
  pad(problem,
      {problem.queries,
       problem.batch,
       problem.heads,
       {zeros(outputs.out, problem.dim_v), {outputs.lse, 1, -infinity}, zeros(outputs.stats, 2)}},
      launcher);
}

void pad_gradients(const Problem& problem, const Gradients& gradients, arch::Launcher& launcher) {
  pad(problem, {problem.queries, problem.batch, problem.heads, {zeros(gradients.dq, problem.dim)}}, launcher);
  pad(problem,
      {problem.keys,
       problem.batch,
       problem.kv_heads,
       {zeros(gradients.dk, problem.dim), zeros(gradients.dv, problem.dim_v)}},
      launcher);
}

View prepare_query_terms(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                         Workspace& workspace, arch::Launcher& launcher) {
  constexpr int64_t columns = sizeof(QueryTerms) / sizeof(float);
  const int64_t entries = entries_of(problem, problem.queries);
  const int32_t rows = problem.queries.capacity;
  const View terms{
      .data = workspace.take<QueryTerms>(entries * problem.heads * rows),
      .batch_stride = problem.queries.packed() ? 0 : columns * rows * problem.heads,
      .head_stride = columns * rows,
      .row_stride = columns,
      .column_stride = 1,
      .dtype = DType::float32,
  };
  const bool chunked = is_chunked(outputs.out, problem.dim_v) && is_chunked(gradients.dout, problem.dim_v);
  const int64_t blocks = entries * problem.heads * ceil_div(rows, QueryTermsParams::rows_per_block);
  launcher.launch("query_terms", SmallKernel::grid(blocks),
                  QueryTermsParams{outputs.out, gradients.dout, gradients.dlse, outputs.stats, terms,
                                   problem.heads, rows, problem.dim_v, chunked});
  return terms;
}

void sum_sink_gradients(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                        View deltas, Workspace& workspace, arch::Launcher& launcher) {
  constexpr int64_t queries_per_part = 128;
  constexpr int64_t most_parts = 512;
  if (!gradients.dsinks.given()) return;
  if (!deltas.given())
    deltas = deltas_in(prepare_query_terms(problem, outputs, gradients, workspace, launcher));
  const int64_t heads = problem.heads;
  const int64_t queries = entries_of(problem, problem.queries) * problem.queries.capacity;
  const auto parts = static_cast<int32_t>(lesser(ceil_div(queries, queries_per_part), most_parts));
  const SinkParams params{problem.sinks,    outputs.stats, deltas,
                          gradients.dsinks, queries,       problem.queries.capacity,
                          problem.heads,    parts,         workspace.take<float>(heads * parts)};
  const int64_t waves = SmallKernel::waves;
  launcher.launch("sum_sink_parts", SmallKernel::grid(ceil_div(heads * parts, waves)), params);
  launcher.launch("join_sink_parts", SmallKernel::grid(ceil_div(heads, waves)), params);
}

}  // namespace regard::gpu
