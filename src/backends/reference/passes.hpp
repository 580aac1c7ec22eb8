#pragma once

#include "semantics/problem.hpp"

namespace regard::reference {

void forward(const Problem& problem, const Outputs& outputs, int threads);
void tangent(const Problem& problem, const Tangents& tangents, int threads);

// Backward, or with tangents the second pass. It computes the softmax and its tangent again in float64, since
// the saved out, stats and tout are rounded.
void backward(const Operands& call, int threads);

}  // namespace regard::reference
