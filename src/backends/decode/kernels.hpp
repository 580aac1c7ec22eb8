// The decode kernels, for this back end and for those that hand them the short sequences of a batch.
#pragma once

#include "backends/decode/plan.hpp"
#include "backends/gpu/plan.hpp"

namespace regard::decode {

inline constexpr Features features = [] {
  using enum Feature;
  return Features{forward,     float16, bfloat16,     extreme_scale, mask,       bias,       alibi,
                  sinks,       lengths, packing,      pages,         causal,     window,     softcap,
                  determinism, shift,   partial_keys, drafts,        e4m3_cache, max_scores, e4m3_queries};
}();

bool is_addressable(const View& view, const Shape& shape);

// Checks the number of heads and the head dims, and that the batch is not empty.
std::optional<Refusal> check_sizes(const Problem& problem, const arch::DeviceLimits& limits);

std::string kernel_name(const Problem& problem, Tiling tiling);
inline std::string kernel_name(const Problem& problem) { return kernel_name(problem, tiling_for(problem)); }

gpu::Kernels plan_kernels(const Problem& problem, int32_t queries_per_sweep, const arch::DeviceLimits& limits,
                          Splitting splitting = Splitting::automatic);

// Whether v is a view of a wide k, under more rows than the usual kernel takes at once.
bool suits_latent_kernel(const Problem& problem);

// Needs `Platform::has_warpgroups`. A run in which v is not a view of k falls back to the usual kernel.
gpu::Kernels plan_latent_kernel(const Problem& problem, int32_t queries_per_sweep,
                                const arch::DeviceLimits& limits, Splitting splitting);

}  // namespace regard::decode
