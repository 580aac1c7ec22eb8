#include "backends/gpu/backward.hpp"

#include "backends/gpu/sink_kernels.hpp"

namespace regard::gpu {
namespace {

Shape rows_of(const Problem& problem) {
  return {problem.queries.packed() ? 1 : problem.batch, problem.heads, problem.queries.capacity};
}

// Unlike `dense_view`, this keeps the row stride where there is only one row, since kernels step by it.
View take_rows(const Context& context, int64_t columns) {
  const Shape rows = rows_of(context.call.problem);
  const int64_t head = rows.rows * columns;
  return {context.workspace.take<float>(count_of(rows) * columns),
          rows.batch > 1 ? rows.heads * head : 0,
          head,
          columns,
          1,
          DType::float32};
}

enum class Wanted : uint8_t { deltas, terms, tangent_terms };

void launch_deltas(const Context& context, const View& result, Wanted kind, Workspace::Range to_clear) {
  const Call& call = context.call;
  const bool of_tangents = kind == Wanted::tangent_terms;
  const View& out = of_tangents ? call.tangents.tout : call.outputs.out;
  const Gradients& gradients = call.gradients;
  const int32_t columns = call.problem.dim_v;
  Shape tasks = rows_of(call.problem);
  tasks.rows = ceil_div(tasks.rows, DeltaParams::rows_per_wave(context.launcher.limits().wave_size));
  const DeltaParams params{out,
                           gradients.dout,
                           of_tangents ? View{} : gradients.dlse,
                           of_tangents ? call.tangents.tlse : View{},
                           kind != Wanted::deltas ? call.outputs.stats : View{},
                           result,
                           call.problem.heads,
                           call.problem.queries.capacity,
                           columns,
                           is_chunked(out, columns) && is_chunked(gradients.dout, columns),
                           count_of(tasks),
                           ClearJob::of(to_clear, SmallKernel::grid_of_waves(count_of(tasks)).blocks)};
  const char* kernel = out.dtype == DType::float32   ? "deltas_float32"
                       : out.dtype == DType::float16 ? "deltas_float16"
                                                     : "deltas_bfloat16";
  context.launcher.launch(kernel, SmallKernel::grid(params.clearing.blocks), params);
}

View take_terms(const Context& context, Wanted kind) {
  const View terms = take_rows(context, sizeof(QueryTerms) / sizeof(float));
  launch_deltas(context, terms, kind, {});
  return terms;
}

}  // namespace

View take_deltas(const Context& context) { return take_rows(context, 1); }

void compute_deltas(const Context& context, const View& deltas, Workspace::Range to_clear) {
  launch_deltas(context, deltas, Wanted::deltas, to_clear);
}

View compute_query_terms(const Context& context) { return take_terms(context, Wanted::terms); }

View compute_tangent_terms(const Context& context) { return take_terms(context, Wanted::tangent_terms); }

void sum_sink_gradients(const Context& context, const View& deltas, const View& tangent_terms) {
  constexpr int64_t queries_per_part = 128;
  constexpr int64_t most_parts = 512;
  const Call& call = context.call;
  const Problem& problem = call.problem;
  if (!call.gradients.dsinks.given()) return;
  const int64_t heads = problem.heads;
  const int64_t queries = int64_t{rows_of(problem).batch} * problem.queries.capacity;
  const auto parts = static_cast<int32_t>(lesser(ceil_div(queries, queries_per_part), most_parts));
  const SinkParams params{problem.sinks,
                          call.outputs.stats,
                          deltas,
                          call.gradients.dsinks,
                          call.tangents.tsinks,
                          tangent_terms,
                          queries,
                          problem.queries.capacity,
                          problem.heads,
                          parts,
                          context.workspace.take<float>(heads * parts)};
  context.launcher.launch("sum_sink_parts", SmallKernel::grid_of_waves(heads * parts), params);
  context.launcher.launch("join_sink_parts", SmallKernel::grid_of_waves(heads), params);
}

}  // namespace regard::gpu
