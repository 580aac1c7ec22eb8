// The small kernels around backward.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/delta_kernel.hpp"

namespace regard::gpu {

// Room for each query's rowsum(dout * out) - dlse: float32 over (batch, head, row), with rows numbered as q's
// are.
View take_deltas(const Context& context);

// Fills that, and saves a launch by also zeroing a part of the workspace.
void compute_deltas(const Context& context, const View& deltas, Workspace::Range to_clear);

// In place of those two. It has the same axes, and a QueryTerms is four columns.
View compute_query_terms(const Context& context);

// For the second pass: the same, with delta's tangent in its place, and with tlse.
View compute_tangent_terms(const Context& context);

inline View deltas_in(View query_terms) {
  if (query_terms.data != nullptr) query_terms.data = query_terms.at<std::byte>(offsetof(QueryTerms, delta));
  return query_terms;
}

// Writes dsinks, if it is asked for, with the same bits every time. It reads `deltas` only where the stats
// are not {0, 0}.
void sum_sink_gradients(const Context& context, const View& deltas, const View& tangent_terms = {});

}  // namespace regard::gpu
