// Forward-mode derivatives (JVP) and the second-order pass on `hopper`.
#pragma once

#include "backends/gpu/context.hpp"

namespace regard::hopper::tangents {

inline constexpr int largest_dim = 128;

constexpr Features features() {
  using enum Feature;
  return {tangent, second, float16,     bfloat16, sinks,        lengths,      packing,
          causal,  window, determinism, shift,    partial_keys, lse_gradient, sink_gradient};
}

// The kernels' names as `explain` shows them.
std::string kernel_names(const Call& call);

void launch_kernels(const gpu::Context& context);

}  // namespace regard::hopper::tangents
