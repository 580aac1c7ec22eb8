#include "backends/hopper/launch.hpp"

#include <atomic>
#include <numeric>

#include "backends/hopper/choice.hpp"
#include "backends/hopper/instances.hpp"

namespace regard::hopper {
namespace {

// The blocks of a fused kernel keep to places this far apart among the queries, or under a window to just
// one. Fewer places are shared by more blocks, but an item loses its place for up to one period.
int32_t period_tokens(const Problem& problem) {
  if (problem.band.left + problem.band.right < problem.queries.max_length / 2) return INT32_MAX;
  return static_cast<int32_t>(
      clamped<int64_t>(typical_length(problem.queries, problem.batch) / 4, 256, 2048));
}

template <class Element>
Instance instance_of(int row) {
  constexpr Instance (*by_share[shares])(int) = {instance_in_share<Element, 0>, instance_in_share<Element, 1>,
                                                 instance_in_share<Element, 2>,
                                                 instance_in_share<Element, 3>};
  return by_share[row % shares](row);
}

// A kernel must ask for its shared memory, once on each device.
Instance ready_instance(const Tiling& tiling, DType dtype, int device) {
  static std::atomic<uint64_t> ready_on[2][tiling_count];
  const auto row = static_cast<int>(&tiling - tilings);
  const bool is_bfloat = dtype == DType::bfloat16;

#ifdef REGARD_HOPPER_TUNING
  if (!is_bfloat) fail(REGARD_UNSUPPORTED, "a build for tuning has only bfloat16");
  const Instance instance = instance_of<BFloat16>(row);
#else
  const Instance instance = is_bfloat ? instance_of<BFloat16>(row) : instance_of<Float16>(row);
#endif

  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  std::atomic<uint64_t>& ready = ready_on[is_bfloat ? 1 : 0][row];
  if ((ready & bit) == 0) {
    cuda::check(cudaFuncSetAttribute(reinterpret_cast<const void*>(instance.kernel),
                                     cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     static_cast<int>(instance.shared_bytes)),
                "reserve shared memory");
    ready |= bit;
  }
  return instance;
}

}  // namespace

KernelLaunch::KernelLaunch(const Context& context, const Tiling& tiling, int32_t parts)
    : context_(context),
      tiling_(tiling),
      own_(tiling.owns_queries() ? params_.problem.queries : params_.problem.keys),
      other_(tiling.owns_queries() ? params_.problem.keys : params_.problem.queries),
      params_{.problem = context.call.problem,
              .outputs = context.call.outputs,
              .gradients = context.call.gradients} {
  Problem& problem = params_.problem;
  if (problem.heads == 0) problem.queries.max_length = 0;
  choose_extras();
  schedule(parts);
  sum_up_visibility();
}

void KernelLaunch::choose_extras() {
  const Problem& problem = params_.problem;
  const bool capped = problem.softcap != 0;
  const bool floats = problem.bias.dtype == DType::float32;
  const bool mapped = tiling_.bias_stages > 0 && other_.max_length > 0 &&
                      problem.keys.max_length < INT32_MAX / 4 &&
                      sm90::is_mappable(sm90::as_16_bits(problem.bias));
  Extras& extras = params_.extras;
  extras.set(Extras::cap | Extras::cap_slope, capped);
  extras.set(Extras::scale, !capped && scales_first(problem));
  extras.set(floats ? Extras::mapped_float_bias : Extras::mapped_bias, mapped);
  extras.set(Extras::strided_bias, problem.bias.given() && !mapped);
  extras.set(problem.segmented() ? Extras::alibi_in_segments : Extras::alibi, problem.slopes.given());
  extras.set(Extras::dropout, problem.dropout.active);
  extras.set(Extras::dropout_off_grid,
             (problem.dropout.origin_query | problem.dropout.origin_key) % 16 != 0 && problem.dropout.active);
  params_.scale_over_cap = capped ? problem.scale / problem.softcap : 0;
  params_.capped_unit = capped ? problem.softcap : extras.has(Extras::scale) ? 1 : problem.scale;
  params_.unit = problem.bias.given() ? 1 : params_.capped_unit;
}

void KernelLaunch::schedule(int32_t parts) {
  const Problem& problem = params_.problem;
  Schedule& schedule = params_.schedule;
  schedule.units = tiling_.owns_queries() ? problem.heads : problem.kv_heads * parts;
  schedule.units_per_kv_head = Divisor(tiling_.owns_queries() ? problem.group : parts);
  schedule.heads_per_unit = Divisor(tiling_.owns_queries() ? 1 : problem.group / parts);
  schedule.items = static_cast<int32_t>(most_tiles(own_, problem.batch, tiling_.rows()) * schedule.units);
  if (schedule.items == 0) return;
  schedule.limits = section_limits();
  schedule.period = period_tokens(problem) / tiling_.columns;

  if (own_.ragged()) {
    schedule.ranking =
        rank_sequences(own_, problem.batch, tiling_.rows(), context_.workspace, context_.stream);
    return;
  }
  schedule.tiles = ceil_div(own_.max_length, tiling_.rows());
  schedule.sections = {schedule.limits, problem.batch * schedule.units, schedule.tiles, other_.max_length};
  // It costs something, since neighbouring heads share lines of memory.
  const View& bias = problem.bias;
  const double bias_bytes = 1.0 * size_of(bias.dtype) * problem.heads * problem.keys.max_length *
                            (bias.row_stride != 0 ? problem.queries.max_length : 1);
  schedule.batch_fastest = bias.given() && bias.batch_stride == 0 && bias.head_stride != 0 &&
                           problem.group == 1 && 2 * bias_bytes > static_cast<double>(cache_bytes());
  schedule.fastest = Divisor(schedule.batch_fastest ? problem.batch : schedule.units);
}

// Each half of L2 keeps a copy of what its multiprocessors read, and one section overlaps the next.
int64_t KernelLaunch::cache_bytes() const { return int64_t{context_.device.l2_bytes} / 4; }

SectionLimits KernelLaunch::section_limits() const {
  const Problem& problem = params_.problem;
  const int32_t least_units = tiling_.owns_queries() ? problem.group : 1;
  // Even work needs no sorting, and shares the most when a head's tiles all run at once.
  if (!may_hide_pairs(problem) && !problem.bias.given()) return {.least_units = least_units};
  const int64_t head_bytes = 2 * (problem.dim + problem.dim_v) + (tiling_.fused() ? 4 * problem.dim : 0);
  const int32_t heads = params_.schedule.heads_per_unit.value();
  const int32_t blocks = context_.device.multiprocessors;
  // The sums of dq for several groups would not stay in L2, which costs more than an uneven end.
  const bool short_end = tiling_.fused() && heads > 1 && params_.schedule.items > 2 * blocks;
  return {.tokens = static_cast<int32_t>(cache_bytes() / head_bytes / heads),
          .least_units = least_units,
          .last_items = problem.band.bounded() ? (short_end ? blocks : 2 * blocks) : 0};
}

void KernelLaunch::sum_up_visibility() {
  const Problem& problem = params_.problem;
  if (problem.mask.given())
    params_.mask = pack_mask(problem, tiling_.owns_queries(), context_.workspace, context_.stream);
  if (!problem.segmented()) return;
  const auto segments = [&](const Side& side) -> Segments {
    const SegmentToken* tokens = &side == &problem.queries ? context_.query_segments : context_.key_segments;
    if (problem.segments_are_runs()) return {tokens};
    return {tokens, sum_up_segments(tokens, side, problem.batch, context_.workspace, context_.stream)};
  };
  params_.own_segments = segments(own_);
  params_.other_segments = segments(other_);
}

void KernelLaunch::map_tensors() {
  const Problem& problem = params_.problem;
  const bool owns_queries = tiling_.owns_queries();
  const View& dout = params_.gradients.dout;
  params_.own_first = sm90::make_tensor_map(owns_queries ? problem.q : problem.k, problem.dim, block_tokens);
  if (tiling_.makes_ds())
    params_.own_second = sm90::make_tensor_map(owns_queries ? dout : problem.v, problem.dim_v, block_tokens);

  if (tiling_.stages_results()) map_results();

  const auto map_other = [&](const View& view, int32_t dim) {
    // An empty tensor may have no address. Only zeros come through its map, so any other will do.
    const View& mapped = other_.max_length > 0 ? view : owns_queries ? problem.q : problem.k;
    return sm90::make_tensor_map(mapped, dim, std::gcd(problem.paging.page_size, tiling_.columns));
  };
  params_.other_first = map_other(owns_queries ? problem.k : problem.q, problem.dim);
  params_.other_second = map_other(owns_queries ? problem.v : dout, problem.dim_v);

  if (params_.extras.has(Extras::mapped_bias | Extras::mapped_float_bias)) {
    const int32_t width = size_of(problem.bias.dtype) / 2;
    params_.bias = sm90::make_tensor_map(sm90::as_16_bits(problem.bias), width * problem.keys.max_length,
                                         owns_queries ? tiling_.rows() : tiling_.columns / width);
  }
}

void KernelLaunch::map_results() {
  const Problem& problem = params_.problem;
  const Gradients& gradients = params_.gradients;
  const auto map = [](const View& result, int32_t dim) {
    return result.given() && result.dtype != DType::float32 ? sm90::make_tensor_map(result, dim, block_tokens)
                                                            : sm90::TensorMap{};
  };
  if (!tiling_.makes_ds()) {
    params_.first_result = map(tiling_.owns_queries() ? params_.outputs.out : gradients.dv, problem.dim_v);
    return;
  }
  params_.first_result = map(tiling_.owns_queries() ? gradients.dq : gradients.dk, problem.dim);
  if (tiling_.makes_dv()) params_.second_result = map(gradients.dv, problem.dim_v);
}

bool KernelLaunch::needs_counter() const {
  return params_.schedule.items > context_.device.multiprocessors &&
         (may_hide_pairs(params_.problem) || own_.max_length % tiling_.rows() != 0);
}

void KernelLaunch::launch(uint32_t* counter) {
  if (!context_.stream.live() || params_.schedule.items == 0) return;
  map_tensors();
  params_.schedule.counter = needs_counter() ? counter : nullptr;
  const Instance instance = ready_instance(tiling_, params_.problem.q.dtype, context_.call.device.index);
  context_.stream.launch(instance.kernel,
                         lesser<int64_t>(params_.schedule.items, context_.device.multiprocessors),
                         tiling_.threads(), params_, instance.shared_bytes);
}

}  // namespace regard::hopper
