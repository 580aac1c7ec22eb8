#include "backends/gpu/merge.hpp"

#include "backends/gpu/merge_kernel.hpp"

namespace regard::gpu {

Parts lay_out_parts(const Problem& problem, int32_t queries_per_buffer, int wave_size) {
  const int32_t chunks_per_row = problem.dim_v / Elements<uint16_t>::count;
  const int32_t chunks = problem.heads * queries_per_buffer * chunks_per_row;
  return {.kv_heads = problem.kv_heads,
          .group = Divisor(problem.group),
          .rows = Divisor(problem.group * queries_per_buffer),
          .chunks_per_row = Divisor(chunks_per_row),
          .blocks_per_join = Divisor(ceil_div(chunks, SmallKernel::waves * wave_size))};
}

void take_buffers(Parts& parts, int64_t buffers, int32_t most_joins, Workspace& workspace) {
  const int64_t rows = parts.index(buffers, 0, 0);
  parts.stats = workspace.take<RowStats>(rows);
  parts.outs = workspace.take<float>(rows * parts.chunks_per_row.value() * Elements<uint16_t>::count);
  parts.joins = workspace.take<Join>(most_joins);
  parts.most_joins = most_joins;
}

MergeParams merge_of(const Context& context, const Parts& parts) {
  // If the device decides the number of joins, there may be far fewer than `most_joins`. Launching blocks for
  // all of those would take longer than the merge, so the resident blocks loop instead.
  const int64_t resident = int64_t{context.launcher.limits().multiprocessors} * merging_blocks;
  return {parts, context.call.problem.sinks, context.call.outputs,
          lesser(int64_t{parts.most_joins} * parts.blocks_per_join.value(),
                 parts.join_count != nullptr ? resident : INT32_MAX)};
}

void merge_parts(const Context& context, const Parts& parts) {
  if (parts.checks_passed != nullptr && context.last_merge != nullptr &&
      context.last_merge->most_joins == 0) {
    *context.last_merge = parts;
    return;
  }
  const MergeParams params = merge_of(context, parts);
  context.launcher.launch("merge_parts", SmallKernel::grid(params.blocks), params);
}

}  // namespace regard::gpu
