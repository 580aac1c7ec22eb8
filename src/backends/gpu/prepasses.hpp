// The small kernels around attention that GPU back ends share. Each function queues its work on the
// launcher and takes its arrays from the workspace, so with `arch::DryRun` it only measures them.
#pragma once

#include "arch/launcher.hpp"
#include "base/workspace.hpp"
#include "semantics/segments.hpp"

namespace regard::gpu {

// Each is [batch][max_length of its side]. Both are null where the problem has no segments.
struct SegmentTokens {
  const SegmentToken* queries = nullptr;
  const SegmentToken* keys = nullptr;
};

SegmentTokens resolve_segments(const Problem& problem, Workspace& workspace, arch::Launcher& launcher);

// These write the rows that are no sequence's tokens: past a length, in a gap, or outside the offsets.
// They touch no other row, and launch nothing unless the problem is ragged.
void pad_outputs(const Problem& problem, const Outputs& outputs, arch::Launcher& launcher);
void pad_gradients(const Problem& problem, const Gradients& gradients, arch::Launcher& launcher);

// What backward needs of one query: a key's weight is exp2((x - max) * log2(e) - log2_sum).
// A query with no weights, padding included, has {0, inf, 0}.
struct alignas(16) QueryTerms {
  float max = 0;
  float log2_sum = infinity;
  float delta = 0;  // rowsum(dout * out) - dlse
};

// Over (batch, head, row), with rows numbered as q's are, adjacent in memory; a QueryTerms is four columns.
View prepare_query_terms(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                         Workspace& workspace, arch::Launcher& launcher);

REGARD_INLINE View deltas_in(View query_terms) {
  if (query_terms.data != nullptr) query_terms.data = query_terms.at<float>(2);
  return query_terms;
}

// Writes dsinks, if it is asked for, with the same bits every time. `deltas` is float32 over (batch, head,
// row), numbered as q's rows are and read only where the stats are not {0, 0}. It is computed if absent.
void sum_sink_gradients(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                        View deltas, Workspace& workspace, arch::Launcher& launcher);

}  // namespace regard::gpu
