#include "backends/gpu/summary.hpp"

#include "backends/gpu/summary_kernels.hpp"
#include "semantics/views.hpp"

namespace regard::gpu {
namespace {

template <class T>
View take_dense(Workspace& workspace, DType dtype, const Shape& shape) {
  return dense_view(workspace.take<T>(count_of(shape)), dtype, shape, shape.columns);
}

// Own tokens lie side by side, as a wave's lanes write and read them.
View take_bits(Workspace& workspace, const Shape& mask, int32_t own, int32_t other) {
  const auto padded = [](int32_t size, int32_t unit) {
    return size == 1 ? 1 : ceil_div(size, block_tokens) * (block_tokens / unit);
  };
  return take_dense<uint32_t>(workspace, DType::int32,
                              {mask.batch, mask.heads, padded(other, 32), padded(own, 1)});
}

void summarise_mask(const Context& context, MaskBitsWanted wanted, VisibilitySummary& summary) {
  const Shape shape = extent_of(argument_named("mask"), context.call);
  const Shape blocks{shape.batch, shape.heads, ceil_div(shape.rows, block_tokens),
                     ceil_div(shape.columns, block_tokens)};
  summary.mask_blocks = take_dense<uint8_t>(context.workspace, DType::boolean, blocks);
  if (wanted.by_query)
    summary.mask_bits_by_query = take_bits(context.workspace, shape, shape.rows, shape.columns);
  if (wanted.by_key)
    summary.mask_bits_by_key = take_bits(context.workspace, shape, shape.columns, shape.rows);
  context.launcher.launch("pack_mask", SmallKernel::grid_of_waves(count_of(blocks)),
                          MaskParams{context.call.problem.mask, shape, blocks, summary});
}

const SegmentBlock* summarise_segments(const Context& context, const SegmentToken* tokens, const Side& side) {
  const int64_t count = int64_t{context.call.problem.batch} * ceil_div(side.max_length, block_tokens);
  const SegmentBlockParams params{tokens, side.max_length, count,
                                  context.workspace.take<SegmentBlock>(count)};
  context.launcher.launch("bound_segments", SmallKernel::grid_of_waves(count), params);
  return params.blocks;
}

}  // namespace

VisibilitySummary summarise_visibility(const Context& context, MaskBitsWanted wanted) {
  const Problem& problem = context.call.problem;
  VisibilitySummary summary{.queries = {context.query_tokens}, .keys = {context.key_tokens}};
  if (problem.mask.given()) summarise_mask(context, wanted, summary);
  if (context.call.features.has(Feature::scattered_segments)) {
    summary.queries.blocks = summarise_segments(context, context.query_tokens, problem.queries);
    summary.keys.blocks = summarise_segments(context, context.key_tokens, problem.keys);
  }
  return summary;
}

}  // namespace regard::gpu
