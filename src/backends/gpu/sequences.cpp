#include "backends/gpu/sequences.hpp"

#include <algorithm>

#include "backends/gpu/clear_kernel.hpp"
#include "backends/gpu/merge.hpp"
#include "semantics/views.hpp"

namespace regard::gpu {
namespace {

void repair_offsets(Context& context, SequenceChecks& checks) {
  Problem& problem = context.call.problem;
  OffsetsParams params{.batch = problem.batch};
  int sides = 0;
  for (const Role role : {Role::query, Role::key}) {
    Side& side = role == Role::query ? problem.queries : problem.keys;
    if (!side.packed()) continue;
    OffsetsParams::Offsets& offsets = checks.offsets[static_cast<int>(role)] = {side.offsets, side.capacity};
    if (problem.batch == 1) continue;
    offsets.repaired = context.workspace.take<RepairedOffset>(int64_t{problem.batch} + 1);
    params.sides[sides++] = offsets;
    side.offsets = {offsets.repaired, sizeof(RepairedOffset) / sizeof(int32_t), 0, DType::int32};
  }
  context.list_launcher.launch("order_offsets", OffsetsParams::grid(sides), params);
}

const SegmentFindings* resolve_segments(Context& context) {
  const Problem& problem = context.call.problem;
  if (!problem.segmented()) return nullptr;
  Workspace& workspace = context.workspace;
  const int64_t batch = problem.batch;
  const int64_t tokens = int64_t{problem.queries.max_length} + problem.keys.max_length;
  const int64_t threads = int64_t{SmallKernel::waves} * context.launcher.limits().wave_size;
  SegmentParams params{.problem = problem,
                       .buckets = static_cast<int32_t>(lesser<int64_t>(tokens + tokens / 4 + 1, INT32_MAX)),
                       .blocks_per_entry = static_cast<int32_t>(ceil_div(tokens, threads))};
  const Workspace::Mark zeroed = workspace.mark();
  params.table = workspace.take<SegmentBucket>(batch * params.buckets);
  params.findings = workspace.take<SegmentFindings>(batch);
  clear(workspace.since(zeroed), context.launcher);
  context.query_tokens = params.queries = workspace.take<SegmentToken>(batch * problem.queries.max_length);
  context.key_tokens = params.keys = workspace.take<SegmentToken>(batch * problem.keys.max_length);
  const arch::Grid grid = SmallKernel::grid(batch * params.blocks_per_entry);
  context.launcher.launch("find_runs", grid, params);
  context.launcher.launch("resolve_tokens", grid, params);
  return params.findings;
}

constexpr auto results_of(Operation operation) {
  return std::ranges::count_if(arguments,
                               [&](const Argument& argument) { return is_written(argument, operation); });
}
static_assert(greater(results_of(Operation::forward), results_of(Operation::backward)) <=
              FinishParams::most_results);

Result result_of(const Argument& argument, const Call& call) {
  const Argument& primal = primal_of(argument);
  const View& view = view_of(argument, call);
  const Shape shape = extent_of(argument, call);
  return {.view = view,
          .shape = shape,
          .has_tokens = primal.form == Form::tokens || primal.form == Form::rows,
          .role = RowAndColumn(primal.axes).row == 'i' ? Role::query : Role::key,
          .chunked = is_chunked(view, shape.columns),
          .padding = argument.name == "lse" || argument.name == "max_scores" ? -infinity : 0};
}

// How many waves check one sequence. Each wave that finds a fault fills the whole sequence with NaN, so the
// total is kept near what a GPU runs at once.
int32_t waves_per_sequence(const Problem& problem) {
  constexpr int32_t most_waves = 2048;
  const int64_t useful = greater<int64_t>(ceil_div(problem.paging.pages_per_sequence, pages_per_round),
                                          int64_t{listed_heads(problem)} * problem.blocks.rows);
  return static_cast<int32_t>(clamped<int64_t>(useful, 1, ceil_div(most_waves, greater(problem.batch, 1))));
}

}  // namespace

SequenceChecks prepare_sequences(Context& context) {
  SequenceChecks checks;
  repair_offsets(context, checks);
  checks.segments = resolve_segments(context);
  checks.kernels = context.launcher.kernels_started();
  return checks;
}

void finish_sequences(const Context& context, const SequenceChecks& checks, IndexFault* pending) {
  const Call& call = context.call;
  const Problem& problem = call.problem;
  if (!problem.has_indices()) return;
  FinishParams params{.problem = problem,
                      .checks = checks,
                      .pending = context.launcher.map_host_memory(pending),
                      .checks_early = context.launcher.kernels_started() > checks.kernels,
                      .waves_per_sequence = waves_per_sequence(problem),
                      .merge = merge_of(context, *context.last_merge)};
  params.checking_blocks = ceil_div<int64_t>(params.checking_waves(), SmallKernel::waves);
  for (const Argument& argument : arguments) {
    if (argument.kind != Kind::tensor || !is_written(argument, call.operation) ||
        !view_of(argument, call).given())
      continue;
    const Result& result = params.results[params.result_count++] = result_of(argument, call);
    const Side& side = side_of(problem, result.role);
    if (!result.has_tokens || !side.ragged() || result.shape.heads == 0) continue;
    params.padding_blocks[static_cast<int>(result.role)] =
        int64_t{result.shape.batch} * ceil_div(side.capacity, context.launcher.limits().wave_size);
  }
  const int64_t blocks =
      params.checking_blocks + params.padding_blocks[0] + params.padding_blocks[1] + params.merge.blocks;
  context.launcher.launch("finish_results", SmallKernel::grid(blocks), params);
}

}  // namespace regard::gpu
