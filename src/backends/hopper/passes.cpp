#include "backends/hopper/passes.hpp"

#include "backends/gpu/backward.hpp"
#include "backends/gpu/merge.hpp"
#include "backends/gpu/summary.hpp"
#include "backends/gpu/term_gradients.hpp"

namespace regard::hopper {
namespace {

using gpu::Context;
using gpu::VisibilitySummary;
using Mode = BiasGradient::Mode;

// The item counter of each launch, and the largest |ds|. All are cleared once, at the start of backward.
struct alignas(16) Counters {
  uint32_t of_queries[3];  // the dq kernel runs up to three times; see `launch_queries`
  uint32_t of_keys;
  uint32_t largest_bias_term;
};

DqSums take_dq_sums(const Problem& problem, const Tiling& tiling, Workspace& workspace) {
  const int32_t tiles = ceil_div(problem.queries.capacity, tiling.columns);
  DqSums sums;
  sums.tiles_per_entry = problem.queries.packed() ? 0 : tiles;
  sums.tiles_per_head =
      problem.queries.packed() ? int64_t{tiles} + problem.batch : int64_t{tiles} * problem.batch;
  sums.data =
      workspace.take<float>(sums.tiles_per_head * problem.heads * tiling.rows() * tiling.dq_piece_columns());
  return sums;
}

BiasGradient plan_bias_gradient(const Call& call, Workspace& workspace) {
  const Problem& problem = call.problem;
  const View& dbias = call.gradients.dbias;
  const Shape shape = call.gradients.bias_shape;
  if (!dbias.given()) return {};
  const auto summed = [](int32_t size, int32_t full) { return size == 1 ? greater<double>(full, 1) : 1; };
  const double terms = summed(shape.batch, problem.batch) * summed(shape.heads, problem.heads) *
                       summed(shape.rows, problem.queries.max_length) *
                       summed(shape.columns, problem.keys.max_length);
  if (terms == 1) {
    return {.mode = Mode::store,
            .aligned = sm90::is_mappable(dbias) && !problem.keys.ragged() && shape.columns % 8 == 0};
  }
  const auto stride = [](int32_t size, int64_t step) { return size > 1 ? step : 0; };
  const int64_t row = ceil_div(shape.columns, 8);
  const int64_t head = row * ceil_div(shape.rows, 16);
  const int64_t count = head * shape.heads * shape.batch * 16 * 8;
  return {.mode = problem.deterministic ? Mode::add_exact : Mode::add,
          .sums = workspace.take<float>(problem.deterministic ? 2 * count : count),
          .batch_stride = stride(shape.batch, head * shape.heads),
          .head_stride = stride(shape.heads, head),
          .row_stride = stride(shape.rows, row),
          .column_stride = stride(shape.columns, 1),
          .terms = terms};
}

bool visits_every_pair(const Problem& problem) {
  return !may_hide_pairs(problem) && problem.batch > 0 && problem.heads > 0 &&
         problem.queries.max_length > 0 && problem.keys.max_length > 0;
}

// If this is false, every item gets a block of its own, and a small call skips the kernel that clears.
bool may_need_counters(const Context& context) {
  const Problem& problem = context.call.problem;
  const int64_t tiles = greater(most_tiles(problem.queries, problem.batch, block_tokens),
                                most_tiles(problem.keys, problem.batch, block_tokens));
  return tiles * greater(problem.heads, problem.kv_heads) > context.launcher.limits().multiprocessors;
}

// Runs the dq kernel, which also computes dbias and dscore_floats. Under a soft cap, dq needs ds times tanh's
// derivative and dbias needs ds alone, so each gets a launch. A deterministic sum of dbias takes one more, to
// find the largest term.
void launch_queries(const Context& context, const VisibilitySummary& visibility, const Tiling& tiling,
                    const View& delta, BiasGradient bias, const gpu::ScatteredSums& floats,
                    Counters* counters) {
  const Call& call = context.call;
  KernelLaunch kernel(context, visibility, tiling);
  Params& params = kernel.params();
  params.delta = delta;
  params.term_gradients.floats = floats;
  bias.largest = &counters->largest_bias_term;
  uint32_t* counter = counters->of_queries;

  if (bias.mode != Mode::none && params.extras.has(Extras::cap) && call.gradients.dq.given()) {
    kernel.launch(counter++);
    params.gradients.dq = {};
  }
  if (bias.mode != Mode::none) params.extras.set(Extras::cap_slope, false);
  params.extras.set(Extras::bias_gradient, bias.mode != Mode::none);
  params.bias_gradient = bias;
  if (bias.mode == Mode::store && !visits_every_pair(call.problem))
    finish_dbias(bias, call.gradients, context.launcher);
  if (bias.mode == Mode::add_exact) {
    params.bias_gradient.mode = Mode::measure;
    kernel.launch(counter++);
    params.bias_gradient.mode = Mode::add_exact;
  }
  kernel.launch(counter);
  if (bias.mode == Mode::add || bias.mode == Mode::add_exact)
    finish_dbias(bias, call.gradients, context.launcher);
}

// Room for float32 dk or dv with `parts` heads in place of each key-value head.
View take_partial(const Problem& problem, int32_t parts, int32_t dim, Workspace& workspace) {
  const int64_t entries = problem.keys.packed() ? 1 : problem.batch;
  const int64_t head = int64_t{problem.keys.capacity} * dim;
  const int64_t entry = head * problem.kv_heads * parts;
  return {workspace.take<float>(entries * entry), entries > 1 ? entry : 0, head, dim, 1, DType::float32};
}

// The sums in the workspace that a kernel which owns keys may add to, besides writing dk and dv.
struct SharedSums {
  DqSums dq;
  BiasGradient key_bias;
  gpu::TermGradients terms;
};

void launch_keys(const Context& context, const VisibilitySummary& visibility, const Tiling& tiling,
                 const View& delta, const SharedSums& sums, uint32_t* counter) {
  const Problem& problem = context.call.problem;
  const Gradients& wanted = context.call.gradients;
  const int32_t parts = parts_of_group(problem, tiling, context.launcher.limits().multiprocessors);
  const bool sums_dk = parts > 1 && wanted.dk.given();
  const bool sums_dv = parts > 1 && wanted.dv.given();
  KernelLaunch kernel(context, visibility, tiling, parts);
  Params& params = kernel.params();
  params.delta = delta;
  params.dq_sums = sums.dq;
  params.bias_gradient = sums.key_bias;
  params.term_gradients = sums.terms;
  if (!tiling.fused()) params.term_gradients.floats = {};  // the dq kernel has summed them
  params.extras.set(Extras::key_bias_gradient, sums.key_bias.mode != Mode::none);
  params.extras.set(Extras::relative_bias_gradient, sums.terms.relative.wanted());
  if (sums_dk) params.gradients.dk = take_partial(problem, parts, problem.dim, context.workspace);
  if (sums_dv) params.gradients.dv = take_partial(problem, parts, problem.dim_v, context.workspace);
  kernel.launch(counter);
  if (tiling.fused())
    finish_dq(problem, sums.dq, tiling.columns, tiling.dq_piece_columns(), wanted.dq, context.launcher);
  if (sums.key_bias.mode != Mode::none) finish_dbias(sums.key_bias, wanted, context.launcher);
  if (sums_dk) finish_parts(problem, params.gradients.dk, parts, problem.dim, wanted.dk, context.launcher);
  if (sums_dv) finish_parts(problem, params.gradients.dv, parts, problem.dim_v, wanted.dv, context.launcher);
}

}  // namespace

void launch_forward(const Context& context, const Choice& choice) {
  KernelLaunch kernel(context, gpu::summarise_visibility(context, {.by_query = true}), *choice.of_queries);
  kernel.launch(kernel.take_counter());
  gpu::merge_parts(context, kernel.params().parts);
}

void launch_backward(const Context& context, const Choice& choice) {
  const Call& call = context.call;
  Workspace& workspace = context.workspace;
  const VisibilitySummary visibility =
      gpu::summarise_visibility(context, {choice.of_queries != nullptr, choice.of_keys != nullptr});
  const View delta = gpu::take_deltas(context);
  const gpu::TermGradients terms = gpu::start_term_gradients(context);

  const Workspace::Mark cleared = workspace.mark();
  Counters unused;
  Counters* counters = workspace.take<Counters>(1);
  if (counters == nullptr) counters = &unused;
  const DqSums dq_sums = choice.fused() ? take_dq_sums(call.problem, *choice.of_keys, workspace) : DqSums{};
  const BiasGradient bias = plan_bias_gradient(call, workspace);
  if (choice.of_queries != nullptr) {
    if (bias.mode != Mode::none || may_need_counters(context))
      gpu::clear(workspace.since(cleared), context.launcher);
    // The dq kernel also computes delta, and leaves it for the kernels that own keys.
    launch_queries(context, visibility, *choice.of_queries, delta,
                   choice.sums_key_bias ? BiasGradient{} : bias, terms.floats, counters);
  } else {
    // This kernel also clears the counters and the sums.
    gpu::compute_deltas(context, delta, workspace.since(cleared));
  }

  if (choice.of_keys != nullptr) {
    const SharedSums sums{dq_sums, choice.sums_key_bias ? bias : BiasGradient{}, terms};
    launch_keys(context, visibility, *choice.of_keys, delta, sums, &counters->of_keys);
  }
  gpu::write_term_gradients(context, terms);
  gpu::sum_sink_gradients(context, delta);
}

}  // namespace regard::hopper
