// The host's side of scatter.hpp.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/scatter.hpp"

namespace regard::gpu {

inline bool wants_term_gradients(const Call& call) {
  return call.gradients.drelative_bias.given() || call.gradients.dscore_floats.given();
}

// Takes and zeroes the sums for whichever of drelative_bias and dscore_floats the call wants.
TermGradients start_term_gradients(const Context& context);

// Writes the sums to the gradients. Queue it after the kernels that add to them.
void write_term_gradients(const Context& context, const TermGradients& sums);

}  // namespace regard::gpu
