#include "backends/hopper/eight_bit/eight_bit.hpp"

#include "backends/gpu/clear_kernel.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/merge.hpp"
#include "backends/gpu/plan.hpp"
#include "backends/hopper/eight_bit/kernels.hpp"
#include "backends/hopper/launch.hpp"

namespace regard::hopper::eight_bit {
namespace {

// Views each two e4m3 elements as one of 16 bits, which is what tensor maps take.
View in_pairs(const View& bytes) {
  return {bytes.data, bytes.batch_stride / 2, bytes.head_stride / 2, bytes.row_stride / 2, 1, DType::float16};
}

Staged take_staged(const Problem& problem, int32_t dim, Workspace& workspace) {
  Staged staged{.dim = dim,
                .tiles_per_entry = problem.keys.packed() ? 0 : ceil_div(problem.keys.capacity, tile_keys),
                .tiles_per_head = static_cast<int32_t>(tiles_per_head(problem)),
                .has_keys = !problem.has_e4m3_queries() || problem.paging.given() ||
                            !sm90::is_mappable(in_pairs(problem.k))};
  const int64_t tiles = staged.index(problem.kv_heads, 0);
  staged.values = workspace.take<uint8_t>(tiles * staged.tile_bytes());
  if (staged.has_keys) staged.keys = workspace.take<uint8_t>(tiles * staged.tile_bytes());
  if (!problem.has_e4m3_queries()) {
    staged.key_units = workspace.take<TileUnit>(tiles);
    staged.key_means = workspace.take<float>(staged.first_column(problem, problem.batch, 0));
  }
  return staged;
}

// The map of k, in place or staged. For staged keys, its batch axis counts a head's tiles.
sm90::TensorMap map_keys(const Problem& problem, const Staged& staged) {
  if (!staged.has_keys) return sm90::make_tensor_map(in_pairs(problem.k), problem.dim / 2, tile_keys);
  const View tiles{staged.keys, staged.tile_bytes(), staged.index(1, 0) * staged.tile_bytes(), staged.dim};
  return sm90::make_tensor_map(in_pairs(tiles), staged.dim / 2, tile_keys);
}

void launch(const gpu::Context& context) {
  const Problem& problem = context.call.problem;
  const Kernel& kernel = kernel_of(problem);
  Workspace& workspace = context.workspace;
  KernelLaunch common(context, {}, kernel.tiling);
  Staged staged = take_staged(problem, kernel.tiling.dim, workspace);

  const Workspace::Mark zeros = workspace.mark();
  uint32_t* counter = common.needs_counter() ? workspace.take<uint32_t>(1) : nullptr;
  if (kernel.rounds())
    staged.value_peaks = workspace.take<uint32_t>(staged.first_column(problem, problem.batch, 0));
  if (workspace.mark() != zeros) gpu::clear(workspace.since(zeros), context.launcher);

  if (const int32_t blocks = common.blocks_to_launch(counter); blocks > 0) {
    stage(problem, staged, context.launcher);
    common.params().other_qk = map_keys(problem, staged);
    launch_kernel(kernel, context.launcher, blocks, {common.params(), staged});
  }
  gpu::merge_parts(context, common.params().parts);
}

}  // namespace

Plan plan(const Call& call) {
  const Kernel& kernel = kernel_of(call.problem);
  const auto addressable = [](const View& view, const Shape& shape) {
    return gpu::is_chunked(view, shape.columns);
  };
  Plan plan = gpu::make_plan(gpu::cuda_platform, call,
                             sentence("forward ", kernel.rounds() ? "int8" : "e4m3", " d", kernel.tiling.dim,
                                      " ", kernel.tiling.rows(), "x", tile_keys),
                             gpu::choose_unaddressable(call, addressable), launch);
  plan.rounds_to_8_bits = kernel.rounds();
  return plan;
}

}  // namespace regard::hopper::eight_bit
