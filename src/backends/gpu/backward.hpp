// The small kernels around backward. A query's *delta* is rowsum(dout * out) - dlse, which is
// FlashAttention's D with the gradient of lse folded in.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/delta_kernel.hpp"

namespace regard::gpu {

// Takes room for the deltas: float32 over (batch, head, row), with rows numbered as q's are.
View take_deltas(const Context& context);

// Computes the deltas. The same kernel zeroes `to_clear`, which saves a launch.
void compute_deltas(const Context& context, const View& deltas, Workspace::Range to_clear);

// Takes room for each query's `QueryTerms`, which include its delta, and computes them. The view is over
// (batch, head, row), with four float32 columns.
View compute_query_terms(const Context& context);

// The same for the second pass. `delta` then holds the delta's tangent, and `tlse` is filled in.
View compute_tangent_terms(const Context& context);

// The deltas alone, as a view of the result of `compute_query_terms`.
inline View deltas_in(View query_terms) {
  if (query_terms.data != nullptr) query_terms.data = query_terms.at<std::byte>(offsetof(QueryTerms, delta));
  return query_terms;
}

// Writes dsinks, if it is asked for, with the same bits every time. It reads `deltas` only where the stats
// are not {0, 0}.
void sum_sink_gradients(const Context& context, const View& deltas, const View& tangent_terms = {});

}  // namespace regard::gpu
