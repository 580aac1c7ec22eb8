#include "backends/hopper/launch.hpp"

#include <numeric>

#include "backends/gpu/clear_kernel.hpp"
#include "backends/gpu/score_source.hpp"
#include "backends/hopper/instances.hpp"
#include "backends/hopper/needs.hpp"

namespace regard::hopper {
namespace {

// Blocks of a fused kernel walk the queries a multiple of this many tokens apart, so that several add to the
// same tile of dq while it is in L2; see Scheduler::skipped_tiles. With a longer period more blocks share a
// tile, but an item that wraps round may then be out of step with all others for up to one period.
int32_t period_tokens(const Problem& problem) {
  if (problem.band.left + problem.band.right < problem.queries.max_length / 2) return INT32_MAX;
  return static_cast<int32_t>(
      clamped<int64_t>(typical_length(problem.queries, problem.batch) / 4, 256, 2048));
}

template <class Element>
Instance instance_of(int row) {
  constexpr Instance (*by_object[objects])(int) = {
      instance_in_object<Element, 0>, instance_in_object<Element, 1>, instance_in_object<Element, 2>,
      instance_in_object<Element, 3>};
  return by_object[row % objects](row);
}

Instance instance_of(const Tiling& tiling, DType dtype) {
  const auto row = static_cast<int>(&tiling - tilings);
  if (dtype == DType::bfloat16) return instance_of<BFloat16>(row);
#ifndef REGARD_HOPPER_TUNING
  if (dtype == DType::float16) return instance_of<Float16>(row);
#endif
  fail(REGARD_UNSUPPORTED, "this build of hopper has no kernels for ", name_of(dtype));
}

// The source from which NVRTC compiles this tiling's kernel with the call's score function.
std::string source_with_function(const Tiling& tiling, const Params& params) {
  return sentence(
      gpu::source_of(params.problem.score_function),
      "#include \"backends/hopper/kernel.cuh\"\n"
      "using namespace regard::hopper;\n"
      "constexpr Tiling tiling = tilings[",
      &tiling - tilings, "].with(Function::", params.term_gradients.floats.wanted() ? "learned" : "applied",
      ");\n"
      "extern \"C\" __global__ void __launch_bounds__(tiling.threads(), 1)\n"
      "attend_with_function(const __grid_constant__ Params params) { run_block<regard::",
      params.problem.q.dtype == DType::float16 ? "Float16" : "BFloat16", ", tiling>(params); }\n");
}

}  // namespace

KernelLaunch::KernelLaunch(const gpu::Context& context, const gpu::VisibilitySummary& visibility,
                           const Tiling& tiling, int32_t parts)
    : context_(context),
      tiling_(tiling),
      own_(tiling.owns_queries() ? params_.problem.queries : params_.problem.keys),
      other_(tiling.owns_queries() ? params_.problem.keys : params_.problem.queries),
      params_{.problem = context.call.problem,
              .outputs = context.call.outputs,
              .gradients = context.call.gradients,
              .visibility = visibility} {
  Problem& problem = params_.problem;
  if (problem.heads == 0) problem.queries.max_length = 0;
  choose_extras();
  schedule(parts);
}

void KernelLaunch::choose_extras() {
  const Problem& problem = params_.problem;
  params_.extras = extras_for(context_.call, tiling_);
  params_.units =
      ScoreUnits::deferred(problem, params_.extras.has(Extras::scale) || problem.score_function.given());
  if (problem.relative_bias.given()) params_.units.last = 1;
}

void KernelLaunch::schedule(int32_t parts) {
  const Problem& problem = params_.problem;
  Schedule& schedule = params_.schedule;
  const int32_t packed = packed_heads(problem, params_.outputs.out, tiling_);
  schedule.packed_heads = Divisor(packed);
  schedule.group_tokens = block_tokens / packed;
  schedule.head_sets_per_kv_head = Divisor(tiling_.owns_queries() ? problem.group / packed : parts);
  schedule.head_sets = tiling_.owns_queries() ? problem.heads / packed : problem.kv_heads * parts;
  schedule.heads_per_set = Divisor(tiling_.owns_queries() ? 1 : problem.group / parts);
  schedule.items = static_cast<int32_t>(
      most_tiles(own_, problem.batch, tiling_.groups * schedule.group_tokens) * schedule.head_sets);
  if (schedule.items == 0) return;
  blocks_ = lesser(schedule.items, context_.launcher.limits().multiprocessors);
  schedule.limits = section_limits();
  schedule.period = period_tokens(problem) / tiling_.columns;
  list_work();
  if (!listed_) order_densely();
}

void KernelLaunch::list_work() {
  const Problem& problem = params_.problem;
  Schedule& schedule = params_.schedule;
  const bool forward = tiling_.job == Job::forward;
  WorkRules rules{.problem = problem,
                  .owns_queries = tiling_.owns_queries(),
                  .blocks = context_.launcher.limits().multiprocessors,
                  .head_sets = schedule.head_sets,
                  .group_tokens = Divisor(schedule.group_tokens),
                  .tile_tokens = Divisor(tiling_.groups * schedule.group_tokens),
                  .columns = Divisor(tiling_.columns)};
  if (forward && !problem.blocks.given()) rules.buffers = buffers_for_parts(rules);
  listed_ = own_.ragged() || rules.buffers > 0;
  if (!listed_) return;
  if (rules.buffers > 0) blocks_ = rules.blocks;
  rules.blocks = blocks_;
  schedule.list = make_work_list(rules, params_.parts, context_.workspace, context_.list_launcher);
}

void KernelLaunch::order_densely() {
  const Problem& problem = params_.problem;
  Schedule& schedule = params_.schedule;
  schedule.tiles = ceil_div(own_.max_length, tiling_.groups * schedule.group_tokens);
  const int32_t head_sets = problem.batch * schedule.head_sets;
  const bool leads = problem.blocks.given() && schedule.tiles > 1;
  schedule.leading = leads ? head_sets : 0;
  schedule.order =
      schedule.limits.order<Divisor>(head_sets, schedule.tiles - (leads ? 1 : 0), other_.max_length);
  // Only a large shared bias is worth this order, since neighbouring heads otherwise share cache lines.
  const View& bias = problem.bias;
  const double bias_bytes = 1.0 * size_of(bias.dtype) * problem.heads * problem.keys.max_length *
                            (bias.row_stride != 0 ? problem.queries.max_length : 1);
  schedule.batch_fastest = bias.given() && bias.batch_stride == 0 && bias.head_stride != 0 &&
                           problem.group == 1 && 2 * bias_bytes > static_cast<double>(cache_bytes());
  schedule.fastest = Divisor(schedule.batch_fastest ? problem.batch : schedule.head_sets);
}

// The part of L2 that one section may fill. Each half of L2 keeps its own copy of what its multiprocessors
// read, and two sections are live while one gives way to the next.
int64_t KernelLaunch::cache_bytes() const { return int64_t{context_.launcher.limits().l2_bytes} / 4; }

SectionLimits KernelLaunch::section_limits() const {
  const Problem& problem = params_.problem;
  const int32_t least_head_sets = tiling_.owns_queries() ? params_.schedule.head_sets_per_kv_head.value() : 1;
  // Items of equal length need no sorting, and hit L2 most often when all of a head's tiles run together.
  if (!may_hide_pairs(problem) && !problem.bias.given()) return {.least_head_sets = least_head_sets};
  const int64_t head_bytes = 2 * (problem.dim + problem.dim_v) + (tiling_.fused() ? 4 * problem.dim : 0);
  const int32_t heads = params_.schedule.heads_per_set.value();
  const int32_t blocks = context_.launcher.limits().multiprocessors;
  // A long last section would push several groups' sums of dq out of L2, which costs more than an uneven end.
  const bool short_end = tiling_.fused() && heads > 1 && params_.schedule.items > 2 * blocks;
  return {.tokens = static_cast<int32_t>(cache_bytes() / head_bytes / heads),
          .least_head_sets = least_head_sets,
          .last_items = problem.band.bounded() ? (short_end ? blocks : 2 * blocks) : 0};
}

sm90::TensorMap KernelLaunch::map_own(const View& view, int32_t dim) const {
  const Schedule& schedule = params_.schedule;
  return sm90::make_tensor_map(view, dim, schedule.group_tokens,
                               tiling_.job == Job::forward ? schedule.packed_heads.value() : 0);
}

void KernelLaunch::map_tensors() {
  const Problem& problem = params_.problem;
  const bool owns_queries = tiling_.owns_queries();
  const View& dout = params_.gradients.dout;
  params_.own_qk = map_own(owns_queries ? problem.q : problem.k, problem.dim);
  if (tiling_.makes_ds()) params_.own_vo = map_own(owns_queries ? dout : problem.v, problem.dim_v);

  if (tiling_.stages_results()) map_results();

  const int32_t piece = std::gcd(problem.paging.page_size, tiling_.columns);
  params_.page_size = Divisor(greater(problem.paging.page_size, 1));
  params_.gathers_pages = piece < least_page_piece;
  const auto map_other = [&](const View& view, int32_t dim) {
    // An empty tensor may have a null address. Its map only ever loads zeros, so another tensor can stand in.
    const View& mapped = other_.max_length > 0 ? view : owns_queries ? problem.q : problem.k;
    return sm90::make_tensor_map(mapped, dim, piece);
  };
  params_.other_qk = map_other(owns_queries ? problem.k : problem.q, problem.dim);
  params_.other_vo = map_other(owns_queries ? problem.v : dout, problem.dim_v);

  if (params_.extras.has(Extras::mapped_bias | Extras::mapped_float_bias)) {
    const int32_t width = size_of(problem.bias.dtype) / 2;
    params_.bias = sm90::make_tensor_map(sm90::as_16_bits(problem.bias), width * problem.keys.max_length,
                                         owns_queries ? tiling_.rows() : tiling_.columns / width);
  }
}

void KernelLaunch::map_results() {
  const Problem& problem = params_.problem;
  const Gradients& gradients = params_.gradients;
  const auto map = [&](const View& result, int32_t dim) {
    return result.given() && result.dtype != DType::float32 ? map_own(result, dim) : sm90::TensorMap{};
  };
  if (tiling_.job == Job::forward) {
    params_.qk_result = map(params_.outputs.out, problem.dim_v);
    return;
  }
  params_.qk_result = map(tiling_.owns_queries() ? gradients.dq : gradients.dk, problem.dim);
  if (tiling_.makes_dv()) params_.vo_result = map(gradients.dv, problem.dim_v);
}

// Even items of equal length are claimed from a counter, since another kernel, such as NCCL's, may be holding
// some multiprocessors. Forward with a work list claims from that list's queues instead.
bool KernelLaunch::needs_counter() const {
  return params_.schedule.items > blocks_ && !(listed_ && tiling_.job == Job::forward);
}

uint32_t* KernelLaunch::take_counter() const {
  if (!needs_counter()) return nullptr;
  const Workspace::Mark start = context_.workspace.mark();
  auto* counter = context_.workspace.take<uint32_t>(1);
  gpu::clear(context_.workspace.since(start), context_.launcher);
  return counter;
}

int32_t KernelLaunch::blocks_to_launch(uint32_t* counter) {
  params_.schedule.counter = needs_counter() ? counter : nullptr;
  return sm90::is_live(context_.launcher) && params_.schedule.items > 0 ? blocks_ : 0;
}

void KernelLaunch::launch(uint32_t* counter) {
  if (blocks_to_launch(counter) == 0) return;
  map_tensors();
  const Instance instance = instance_of(tiling_, params_.problem.q.dtype);
  const arch::Grid grid{blocks_, tiling_.threads() / context_.launcher.limits().wave_size,
                        instance.shared_bytes};
  if (!params_.problem.score_function.given()) return instance.launch(context_.launcher, grid, params_);
  context_.launcher.launch(arch::KernelSource{source_with_function(tiling_, params_)}, grid, params_);
}

}  // namespace regard::hopper
