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

// A latent tiling needs `Platform::has_warpgroups`.
gpu::Kernels plan_kernels(const Problem& problem, Tiling tiling, int32_t queries_per_sweep,
                          const arch::DeviceLimits& limits, Splitting splitting = Splitting::automatic);

// Whether v is a view of a wide k, under more rows than the usual kernel takes at once.
bool suits_latent_kernel(const Problem& problem);

}  // namespace regard::decode
