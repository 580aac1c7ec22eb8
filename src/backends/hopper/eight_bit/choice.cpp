#include "backends/hopper/eight_bit/choice.hpp"

#include <algorithm>

#include "backends/hopper/estimates.hpp"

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

// Staging takes room for every key that the page table could name, which may be far more than the cache has.
bool staging_fits(const Problem& problem) {
  const Paging& paging = problem.paging;
  return !paging.given() ||
         int64_t{problem.batch} * problem.keys.capacity <= int64_t{2} * paging.total_pages * paging.page_size;
}

// Whether the faster products make up for staging, and for padding the head dims to the kernel's.
bool pays(const Problem& problem) {
  // With lengths on the device, this estimate follows the batch and the cache's room. A sequence's bits must
  // not.
  if (problem.deterministic && (problem.queries.ragged() || problem.keys.ragged())) return false;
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

}  // namespace

const Kernel& kernel_of(const Problem& problem) {
  return *std::ranges::find_if(kernels, [&](const Kernel& kernel) {
    return kernel.scores == scores_of(problem) && kernel.tiling.dim >= greater(problem.dim, problem.dim_v);
  });
}

int64_t tiles_per_head(const Problem& problem) {
  const int64_t tiles = ceil_div(problem.keys.capacity, tile_keys);
  return problem.keys.packed() ? tiles + problem.batch : tiles * problem.batch;
}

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

}  // namespace regard::hopper::eight_bit
