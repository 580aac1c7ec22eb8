// The host's side of scatter.hpp.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/scatter.hpp"

namespace regard::gpu {

inline bool wants_term_gradients(const Call& call) {
  return call.gradients.drelative_bias.given() || call.gradients.dscore_floats.given();
}

// Sums of 0 for those that the call asks for, which are exact if it is `deterministic`.
TermGradients start_term_gradients(const Context& context);

// After the kernels that add to them.
void write_term_gradients(const Context& context, const TermGradients& sums);

}  // namespace regard::gpu
