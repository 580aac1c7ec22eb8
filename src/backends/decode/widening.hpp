#pragma once

#include "backends/decode/mixed_batch.hpp"

namespace regard::decode {

inline gpu::Kernels plan_widening(const Problem& problem, const arch::DeviceLimits& limits,
                                  gpu::Kernels for_prompts) {
  return plan_mixed_batch(problem, limits, std::move(for_prompts), true);
}

}  // namespace regard::decode
