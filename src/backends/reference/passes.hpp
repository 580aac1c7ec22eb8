#pragma once

#include "semantics/problem.hpp"

namespace regard::reference {

void forward(const Problem& problem, const Outputs& outputs, int threads);

// It takes no outputs: those are rounded, so it computes the softmax again.
void backward(const Problem& problem, const Gradients& gradients, int threads);

}  // namespace regard::reference
