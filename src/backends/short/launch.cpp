#include "backends/short/launch.hpp"

#include "backends/short/join_kernel.hpp"
#include "semantics/views.hpp"

namespace regard::short_keys {
namespace {

Parts take_parts(Workspace& workspace, int32_t count, const Shape& padded) {
  return {dense_view(workspace.take<float>(count * count_of(padded)), DType::float32, padded, padded.columns),
          count_of(padded), count};
}

void join(const gpu::Context& context, const Parts& parts, const View& result, const Shape& shape) {
  if (!parts.given()) return;
  constexpr int32_t parts_per_lane = 8;
  const int wave_size = context.launcher.limits().wave_size;
  int32_t wave_elements = wave_size;
  while (wave_elements > 1 && wave_size / wave_elements * parts_per_lane < parts.count) wave_elements /= 2;
  const JoinParams params{parts,
                          result,
                          gpu::Divisor(shape.heads),
                          gpu::Divisor(shape.rows),
                          gpu::Divisor(shape.columns),
                          static_cast<int32_t>(count_of(shape)),
                          gpu::Divisor(wave_elements)};
  context.launcher.launch("short_join",
                          gpu::SmallKernel::grid_of_waves(ceil_div(params.elements, wave_elements)), params);
}

// Blocks write dbias as if each head had its own bias. If the heads share one, each head's sums are one more
// part.
Parts with_heads_as_parts(const Parts& parts, int32_t heads) {
  return {parts.first, parts.stride / heads, parts.count * heads};
}

}  // namespace

std::string kernel_name(const Call& call, const Schedule& schedule) {
  return sentence("short_", name_of(call.operation), '_', name_of(call.problem.q.dtype), '_', schedule.dim);
}

void launch(const gpu::Context& context, const std::string& kernel, const Schedule& schedule,
            bool scales_first) {
  const Problem& problem = context.call.problem;
  const Gradients& gradients = context.call.gradients;
  Params params{problem, context.call.outputs, gradients, schedule, scales_first};
  const int32_t padded_keys = schedule.key_tiles * side;
  if (const int32_t count = schedule.tile_parts.value(); count > 1) {
    const Shape padded{problem.batch, problem.kv_heads, padded_keys, schedule.dim};
    if (gradients.dk.given()) params.dk = take_parts(context.workspace, count, padded);
    if (gradients.dv.given()) params.dv = take_parts(context.workspace, count, padded);
  }
  if (gradients.dbias.given()) {
    params.dbias = take_parts(context.workspace, schedule.batch_parts,
                              {1, problem.heads, schedule.head_tiles.value() * side, padded_keys});
  }

  context.launcher.launch(
      kernel, {schedule.blocks(), schedule.waves, static_cast<int>(schedule.shared.bytes)}, params);

  const int32_t keys = problem.keys.capacity;
  join(context, params.dk, gradients.dk, {problem.batch, problem.kv_heads, keys, problem.dim});
  join(context, params.dv, gradients.dv, {problem.batch, problem.kv_heads, keys, problem.dim_v});
  join(context,
       gradients.bias_shape.heads == 1 ? with_heads_as_parts(params.dbias, problem.heads) : params.dbias,
       gradients.dbias, gradients.bias_shape);
}

}  // namespace regard::short_keys
