// The decode kernels, for this back end and for `tile`, which hands them the short sequences of a batch.
#pragma once

#include "backends/decode/plan.hpp"
#include "backends/gpu/plan.hpp"

namespace regard::decode {

inline constexpr Features features = [] {
  using enum Feature;
  return Features{forward,     float16, bfloat16,     extreme_scale, mask,       bias,      alibi,
                  sinks,       lengths, packing,      pages,         causal,     window,    softcap,
                  determinism, shift,   partial_keys, drafts,        e4m3_cache, max_scores};
}();

bool is_addressable(const View& view, const Shape& shape);

// Of the heads and their dims.
std::optional<Refusal> check_sizes(const Problem& problem, const arch::DeviceLimits& limits);

std::string kernel_name(const Problem& problem);

gpu::Kernels plan_kernels(const Problem& problem, int32_t queries_per_sweep, const arch::DeviceLimits& limits,
                          Splitting splitting = Splitting::automatic);

}  // namespace regard::decode
