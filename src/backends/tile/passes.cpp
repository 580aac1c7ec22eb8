#include "backends/tile/passes.hpp"

#include <algorithm>
#include <array>

#include "backends/gpu/backward.hpp"
#include "backends/gpu/score_source.hpp"
#include "backends/gpu/summary.hpp"
#include "backends/gpu/term_gradients.hpp"
#include "backends/tile/bias_gradient.hpp"
#include "backends/tile/dq_sums.hpp"
#include "semantics/views.hpp"

namespace regard::tile {
namespace {

constexpr Instance write_dq{"write_dq", write_dq_config};

Tensor tensor_of(const View& view, int32_t columns) {
  return view.given() ? Tensor{view, columns, gpu::is_chunked(view, columns)} : Tensor{.chunked = true};
}

// Views the relative bias as a Toeplitz matrix over (query, key): each row starts one element before the row
// above.
View as_bias(View relative, const Problem& problem) {
  if (relative.data != nullptr)
    relative.data =
        relative.at<float>(relative.offset(0, 0, greater<int64_t>(problem.relative_place(0, 0), 0)));
  relative.column_stride = relative.row_stride;
  relative.row_stride = -relative.row_stride;
  return relative;
}

class Launches {
 public:
  Launches(const gpu::Context& context, const Selection& selection)
      : context_(context),
        selection_(selection),
        call_(context.call),
        problem_(call_.problem),
        workspace_(context.workspace),
        launcher_(context.launcher),
        params_{.problem = problem_,
                .tbias = call_.tangents.tbias,
                .tsinks = call_.tangents.tsinks,
                .visibility = gpu::summarise_visibility(
                    context, {.lists_by_key = selection.keys != nullptr || selection.values != nullptr})} {
    for (const View& bias : {problem_.bias, as_bias(problem_.relative_bias, problem_)}) {
      if (bias.given()) params_.biases[params_.bias_count++] = bias;
    }
    if (problem_.score_function.given() && selection.function_source.empty())
      params_.problem.score_function.nodes = gpu::upload_nodes(context);
  }

  void forward() {
    const Instance& instance = *selection_.out;
    if (call_.operation == Operation::tangent) {
      params_.lse = call_.tangents.tlse;
      return launch_strips(instance, {}, call_.tangents.tout);
    }
    params_.lse = call_.outputs.lse;
    params_.max_scores = call_.outputs.max_scores;
    params_.stats = call_.outputs.stats;
    launch_strips(instance, {}, call_.outputs.out);
  }

  void backward() {
    const Selection& selection = selection_;
    const Gradients& gradients = call_.gradients;
    params_.query_terms = gpu::compute_query_terms(context_);
    if (call_.operation == Operation::second) params_.tangent_terms = gpu::compute_tangent_terms(context_);
    gpu::sum_sink_gradients(context_, gpu::deltas_in(params_.query_terms), params_.tangent_terms);
    params_.terms = gpu::start_term_gradients(context_);
    if (selection.queries != nullptr) launch_strips(*selection.queries, gradients.dq, {});
    gpu::write_term_gradients(context_, params_.terms);
    if (selection.shares_dq) clear_dq_sums(selection.keys->config);
    if (selection.keys != nullptr) launch_strips(*selection.keys, gradients.dk, gradients.dv);
    if (selection.shares_dq) launch_strips(write_dq, gradients.dq, {});
    if (selection.values != nullptr) launch_strips(*selection.values, {}, gradients.dv);
    if (selection.bias != nullptr) sum_bias_gradient(*selection.bias);
  }

 private:
  TensorPair pair_of(const View& qk, const View& vo) const {
    return {tensor_of(qk, problem_.dim), tensor_of(vo, problem_.dim_v)};
  }

  void launch(const Instance& instance, int64_t blocks) {
    params_.own = pair_of(problem_.q, call_.gradients.dout);
    params_.other = pair_of(problem_.k, problem_.v);
    if (instance.config.owns_keys()) std::swap(params_.own, params_.other);
    if (instance.config.has_tangents()) list_operands(instance.config);
    const arch::Grid grid{blocks, instance.config.waves, instance.shared_bytes};
    if (selection_.function_source.empty() || &instance == &write_dq)
      return launcher_.launch(instance.name, grid, params_);
    launcher_.launch(
        arch::KernelSource{selection_.function_source + source_of(instance.config, selection_.bare)}, grid,
        params_);
  }

  void list_operands(const Config& config) {
    TensorPair own = pair_of(call_.tangents.tq, {});
    TensorPair other = pair_of(call_.tangents.tk, call_.tangents.tv);
    if (config.owns_keys()) std::swap(own, other);
    std::ranges::copy(std::array{params_.own.qk, own.qk, params_.own.vo, own.vo}, params_.own_operands);
    std::ranges::copy(std::array{params_.other.qk, other.qk, params_.other.vo, other.vo},
                      params_.other_operands);
  }

  void launch_strips(const Instance& instance, const View& result_qk, const View& result_vo) {
    params_.results = pair_of(result_qk, result_vo);
    const Schedule& schedule = params_.schedule = schedule_for(instance.config);
    launch(instance, schedule.all_heads * schedule.tiles * schedule.slices);
  }

  void clear_dq_sums(const Config& config) {
    const Schedule schedule = schedule_for(write_dq_config);
    const int64_t count = schedule.all_heads * schedule.tiles * DqSums::rows * config.dim;
    const Workspace::Mark start = workspace_.mark();
    params_.dq_sums = {workspace_.take<float>(count), schedule.tiles, config.dim};
    gpu::clear(workspace_.since(start), launcher_);
  }

  Schedule schedule_for(const Config& config) const {
    const Side& own = config.owns_keys() ? problem_.keys : problem_.queries;
    Schedule schedule{.heads = config.owns_keys() ? problem_.kv_heads : problem_.heads};
    schedule.all_heads =
        int64_t{schedule.heads} * (own.packed() ? lesser(problem_.batch, 1) : problem_.batch);
    schedule.tiles = own.packed() ? int64_t{own.capacity} / config.rows + problem_.batch
                                  : ceil_div(own.max_length, config.rows);
    if (config.pieced()) {
      schedule.slices = greater(ceil_div(params_.results.qk.columns, config.dim),
                                ceil_div(params_.results.vo.columns, config.dim_v));
      if (config.can_add_terms()) schedule.slices = greater(schedule.slices, 1);  // with no dq to write
    }
    // Under a band some strips are longer than others, and those should start first.
    const bool uneven = problem_.band.bounded();
    schedule.last_first = uneven && config.owns_keys() == (problem_.band.left < problem_.band.right);
    if (schedule.all_heads > 0 && schedule.tiles > 0)
      schedule.order = {schedule.all_heads, schedule.tiles, uneven ? heads_in_cache(config) : 1};
    return schedule;
  }

  // How many heads to run together, so that the tokens which they stream fit in a third of L2.
  int32_t heads_in_cache(const Config& config) const {
    constexpr int64_t most = 1024;
    const Side& other = config.owns_keys() ? problem_.queries : problem_.keys;
    const int64_t head_bytes =
        int64_t{greater(other.length_hint, 1)} * (problem_.dim + problem_.dim_v) * size_of(config.type);
    const int64_t fitting = launcher_.limits().l2_bytes / 3 / head_bytes;
    const int64_t heads =
        config.owns_keys() ? fitting / problem_.group : greater<int64_t>(fitting, 1) * problem_.group;
    return static_cast<int32_t>(clamped<int64_t>(heads, 1, most));
  }

  BiasSchedule bias_schedule(const Config& config) const {
    constexpr int64_t blocks_per_multiprocessor = 8;
    const Shape& shape = call_.gradients.bias_shape;
    const auto if_summed = [](int32_t size, int32_t then, int32_t otherwise) {
      return size == 1 ? then : otherwise;
    };
    BiasSchedule schedule{
        .owned = {shape.batch, shape.heads, ceil_div(shape.rows, config.rows),
                  ceil_div(shape.columns, config.columns)},
        .repeats = {if_summed(shape.batch, problem_.batch, 1), if_summed(shape.heads, problem_.heads, 1),
                    if_summed(shape.rows, ceil_div(problem_.queries.max_length, config.rows), 1),
                    if_summed(shape.columns, ceil_div(problem_.keys.max_length, config.columns), 1)},
        .sums = {shape.batch, shape.heads,
                 if_summed(shape.rows, clamped(problem_.queries.max_length, 1, config.rows), shape.rows),
                 if_summed(shape.columns, clamped(problem_.keys.max_length, 1, config.columns),
                           shape.columns)},
    };
    const int64_t wanted =
        blocks_per_multiprocessor * launcher_.limits().multiprocessors / count_of(schedule.owned);
    schedule.parts = static_cast<int32_t>(greater<int64_t>(lesser(wanted, count_of(schedule.repeats)), 1));
    return schedule;
  }

  void sum_bias_gradient(const Instance& instance) {
    const View& dbias = call_.gradients.dbias;
    const Shape& shape = call_.gradients.bias_shape;
    if (count_of(shape) == 0) return;
    const BiasSchedule& schedule = params_.bias = bias_schedule(instance.config);
    const Shape terms{schedule.parts, 1, schedule.sums.rows / shape.rows,
                      schedule.sums.columns / shape.columns};
    Shape all_parts = schedule.sums;
    all_parts.batch *= schedule.parts;
    const bool is_whole_sum = count_of(terms) == 1;
    const View sums = is_whole_sum ? dbias
                                   : dense_view(workspace_.take<float>(count_of(all_parts)), DType::float32,
                                                all_parts, all_parts.columns);
    params_.results.qk = tensor_of(sums, schedule.sums.columns);
    launch(instance, count_of(schedule.owned) * schedule.parts);
    if (is_whole_sum) return;

    const int wave_size = launcher_.limits().wave_size;
    const bool by_waves = count_of(terms) >= wave_size;
    const int64_t elements_per_block = int64_t{gpu::SmallKernel::waves} * (by_waves ? 1 : wave_size);
    launcher_.launch("join_bias_sums", gpu::SmallKernel::grid(ceil_div(count_of(shape), elements_per_block)),
                     BiasSumParams{sums, dbias, shape, terms, by_waves});
  }

  const gpu::Context& context_;
  const Selection& selection_;
  const Call& call_;
  const Problem& problem_;
  Workspace& workspace_;
  arch::Launcher& launcher_;
  Params params_;
};

}  // namespace

void launch_kernels(const gpu::Context& context, const Selection& selection) {
  Launches launches(context, selection);
  if (has_gradients(context.call.operation)) {
    launches.backward();
  } else {
    launches.forward();
  }
}

}  // namespace regard::tile
