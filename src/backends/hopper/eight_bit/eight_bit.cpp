#include "backends/hopper/eight_bit/eight_bit.hpp"

#include <algorithm>

#include "backends/gpu/clear_kernel.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/merge.hpp"
#include "backends/gpu/plan.hpp"
#include "backends/hopper/eight_bit/kernels.hpp"
#include "backends/hopper/launch.hpp"

namespace regard::hopper::eight_bit {
namespace {

Features features_of(Scores scores) {
  using enum Feature;
  constexpr Features both{forward, bfloat16, sinks,       lengths, packing,      pages,
                          causal,  window,   determinism, shift,   partial_keys, extreme_scale};
  // The int8 kernels take no soft cap, since subtracting k's mean would change capped scores. They take no
  // max_scores either, which should not come from quantised inputs.
  return both | (scores == Scores::e4m3 ? Features{e4m3_queries, e4m3_cache, softcap, max_scores}
                                        : Features{float16});
}

Scores scores_of(const Problem& problem) { return problem.has_e4m3_queries() ? Scores::e4m3 : Scores::int8; }

const Kernel& kernel_of(const Problem& problem) {
  return *std::ranges::find_if(kernels, [&](const Kernel& kernel) {
    return kernel.scores == scores_of(problem) && kernel.tiling.dim >= greater(problem.dim, problem.dim_v);
  });
}

int64_t tiles_per_head(const Problem& problem) {
  const int64_t tiles = ceil_div(problem.keys.capacity, tile_keys);
  return problem.keys.packed() ? tiles + problem.batch : tiles * problem.batch;
}

// Staging takes room for every key that the page table could name, which may be far more than the cache has.
bool staging_fits(const Problem& problem) {
  const Paging& paging = problem.paging;
  return !paging.given() ||
         int64_t{problem.batch} * problem.keys.capacity <= int64_t{2} * paging.total_pages * paging.page_size;
}

// Whether the faster products make up for staging, and for padding the head dims to the kernel's.
bool pays(const Problem& problem) {
  // A sequence's bits must not depend on the rest of its batch.
  if (problem.deterministic && (problem.queries.packed() || problem.keys.packed() || problem.paging.given()))
    return false;
  const auto keys = static_cast<double>(keys_seen(problem));
  // How many rows of queries read a typical key, and so share the cost of staging it.
  const double readers = keys * problem.group *
                         static_cast<double>(typical_length(problem.queries, problem.batch)) /
                         greater(static_cast<double>(typical_length(problem.keys, problem.batch)), 1.0);
  // In a serving step, one prompt may raise that mean while most caches are read only once.
  const bool may_decode = problem.may_have_cache() && problem.queries.ragged() && problem.batch > 1;
  if (problem.has_e4m3_queries()) return readers >= (may_decode ? 1024 : 128) && 2 * keys >= tile_keys;
  const bool fills_kernel = 8 * (problem.dim + problem.dim_v) >= 7 * 2 * kernel_of(problem).tiling.dim;
  return fills_kernel && lesser(readers, keys) >= 4096;
}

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

std::optional<Refusal> check(const Call& call) {
  const Problem& problem = call.problem;
  if (!problem.has_e4m3_queries() && !problem.may_round_to_8_bits)
    return refuse("variant", "8-bit products need q in e4m3, or precision 8bit");
  if (!features_of(scores_of(problem)).includes(call.features)) {
    return refuse(
        "variant",
        "the 8-bit kernels take causal masks, windows, lengths, packing, pages and sinks, and only with q "
        "in e4m3 an e4m3 cache, softcap and max_scores");
  }
  const double tiles = static_cast<double>(tiles_per_head(problem)) * problem.kv_heads;
  if (problem.keys.max_length == 0 || tiles == 0 || tiles > INT32_MAX / 2)
    return refuse("size", "the 8-bit kernels take 1 to ", INT32_MAX / 2, " tiles of keys, not ", tiles);
  return {};
}

bool is_chosen(const Call& call) {
  if (!call.variant.empty()) return call.variant == variant;
  if (check(call)) return false;
  // The 16-bit kernels refuse this call, so if the caller names `hopper`, these run it whatever their speed.
  if (call.named && call.problem.has_e4m3_queries() && call.problem.deterministic) return true;
  return staging_fits(call.problem) && pays(call.problem);
}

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
