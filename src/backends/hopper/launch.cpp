#include "backends/hopper/launch.hpp"

#include <atomic>
#include <numeric>

#include "backends/hopper/choice.hpp"
#include "backends/hopper/instances.hpp"

namespace regard::hopper {
namespace {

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
  const Instance instance = is_bfloat ? instance_of<BFloat16>(row) : instance_of<Float16>(row);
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
  const bool mapped = tiling_.bias_stages > 0 && other_.max_length > 0 && sm90::is_mappable(problem.bias);
  Extras& extras = params_.extras;
  extras.set(Extras::cap | Extras::cap_slope, capped);
  extras.set(Extras::scale, !capped && scales_first(problem));
  extras.set(mapped ? Extras::mapped_bias : Extras::strided_bias, problem.bias.given());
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
  schedule.parts = parts;
  schedule.units = tiling_.owns_queries() ? problem.heads : problem.kv_heads * parts;
  schedule.tiles = ceil_div(own_.max_length, tiling_.rows());
  most_items_ = most_tiles(own_, problem.batch, tiling_.rows()) * schedule.units;
  if (own_.ragged() && most_items_ > 0) {
    schedule.ranking =
        rank_sequences(own_, problem.batch, tiling_.rows(), context_.workspace, context_.stream);
  }

  // Each half of L2 keeps a copy of what its multiprocessors read.
  const int64_t cache_bytes = context_.device.l2_bytes * 2 / 5;
  const double bias_bytes =
      2.0 * problem.heads * own_.max_length * (problem.bias.row_stride != 0 ? other_.max_length : 1);
  // It costs something, since neighbouring heads share lines of memory.
  schedule.batch_fastest = problem.bias.given() && 3 * bias_bytes > static_cast<double>(cache_bytes) &&
                           problem.bias.batch_stride == 0 && problem.bias.head_stride != 0 &&
                           problem.group == 1;
  schedule.section_units = tiling_.owns_queries() ? problem.group : 1;
  // Even work needs no sorting, and shares the most when a head's tiles all run at once.
  if (!may_hide_pairs(problem) && !problem.bias.given()) return;
  const int64_t heads = tiling_.owns_queries() ? 1 : problem.group / parts;
  const int64_t token_bytes =
      heads * (2 * (problem.dim + problem.dim_v) + (tiling_.fused() ? 4 * problem.dim : 0));

  schedule.section_tokens = static_cast<int32_t>(cache_bytes / token_bytes);
  schedule.last_section_items = problem.band.bounded() ? 2 * context_.device.multiprocessors : 0;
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

  if (params_.makes_delta)
    params_.out = sm90::make_tensor_map(params_.outputs.out, problem.dim_v, block_tokens);
  if (tiling_.stages_results()) map_results();

  const auto map_other = [&](const View& view, int32_t dim) {
    // An empty tensor may have no address. Only zeros come through its map, so any other will do.
    const View& mapped = other_.max_length > 0 ? view : owns_queries ? problem.q : problem.k;
    return sm90::make_tensor_map(mapped, dim, std::gcd(problem.paging.page_size, tiling_.columns));
  };
  params_.other_first = map_other(owns_queries ? problem.k : problem.q, problem.dim);
  params_.other_second = map_other(owns_queries ? problem.v : dout, problem.dim_v);

  if (params_.extras.has(Extras::mapped_bias)) {
    params_.bias = sm90::make_tensor_map(problem.bias, problem.keys.max_length,
                                         owns_queries ? tiling_.rows() : tiling_.columns);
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
  if (tiling_.makes_dv() && tiling_.own_second_stages() > 1)
    params_.second_result = map(gradients.dv, problem.dim_v);
}

bool KernelLaunch::needs_counter() const {
  return most_items_ > context_.device.multiprocessors &&
         (may_hide_pairs(params_.problem) || own_.max_length % tiling_.rows() != 0);
}

void KernelLaunch::launch(uint32_t* counter) {
  if (!context_.stream.live() || most_items_ == 0) return;
  map_tensors();

  params_.schedule.counter = needs_counter() ? counter : nullptr;
  const Instance instance = ready_instance(tiling_, params_.problem.q.dtype, context_.call.device.index);
  context_.stream.launch(instance.kernel, lesser<int64_t>(most_items_, context_.device.multiprocessors),
                         tiling_.threads(), params_, instance.shared_bytes);
}

}  // namespace regard::hopper
