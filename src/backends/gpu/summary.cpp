#include "backends/gpu/summary.hpp"

#include "backends/gpu/list_kernels.hpp"
#include "backends/gpu/summary_kernels.hpp"
#include "semantics/views.hpp"

namespace regard::gpu {
namespace {

template <class T>
View take_dense(Workspace& workspace, DType dtype, const Shape& shape) {
  return dense_view(workspace.take<T>(count_of(shape)), dtype, shape, shape.columns);
}

// Room for a mask in bits. The words of neighbouring own tokens are adjacent, so a wave's accesses coalesce.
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

void list_blocks(const Context& context, bool by_key, VisibilitySummary& summary) {
  const Problem& problem = context.call.problem;
  const BlockSparsity& given = problem.blocks;
  const auto stored = [&](int64_t View::* stride, int32_t size) {
    return given.indices.*stride != 0 || given.mask_indices.*stride != 0 ? size : lesser(size, 1);
  };
  ListParams params{.given = given, .key_blocks = ceil_div(problem.keys.max_length, sparse_block_tokens)};
  const Shape& shape = params.shape = {
      stored(&View::batch_stride, problem.batch), stored(&View::head_stride, problem.heads),
      ceil_div(problem.queries.max_length, sparse_block_tokens), lesser(given.width, params.key_blocks)};
  if (count_of(shape) > INT32_MAX)
    fail(REGARD_UNSUPPORTED, "block_indices has ", count_of(shape), " entries, but a GPU takes under 2^31");

  const auto take = [&](ListParams::Lists& lists, int64_t own_blocks) {
    lists = {context.workspace.take<Interval>(params.planes() * own_blocks),
             context.workspace.take<ListedBlock>(count_of(shape)),
             context.workspace.take<PackedBlockMask>(given.mask_count)};
    return BlockLists{lists.rows, shape.batch > 1 ? shape.heads * own_blocks : 0,
                      shape.heads > 1 ? own_blocks : 0, lists.entries, lists.masks};
  };
  summary.lists_by_query = take(params.by_query, shape.rows);
  if (by_key) summary.lists_by_key = take(params.by_key, params.key_blocks);

  const int64_t quarters = int64_t{ListParams::quarters} * given.mask_count;
  context.launcher.launch("copy_lists", SmallKernel::grid_of_waves(params.planes() * shape.rows + quarters),
                          params);
  if (by_key) {
    context.launcher.launch("transpose_lists",
                            SmallKernel::grid_of_waves(params.planes() * params.key_blocks), params);
  }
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
  if (problem.blocks.given()) list_blocks(context, wanted.by_key || wanted.lists_by_key, summary);
  if (context.call.features.has(Feature::scattered_segments)) {
    summary.queries.blocks = summarise_segments(context, context.query_tokens, problem.queries);
    summary.keys.blocks = summarise_segments(context, context.key_tokens, problem.keys);
  }
  return summary;
}

}  // namespace regard::gpu
