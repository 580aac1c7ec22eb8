// Small kernels that run before and after cuDNN's, so that padding and rows with no keys get the contract's
// values. A token is *idle* if it is padding or, by lengths and causality, sees no token of the other side.
#pragma once

#include "semantics/segments.hpp"

namespace regard::cudnn {

// Each function queues one kernel on the current device.
class EdgeKernels {
 public:
  EdgeKernels(const Problem& problem, void* stream) : problem_(problem), stream_(stream) {}

  // Writes the lengths as cuDNN needs them: int32, contiguous, and from 1 to the capacity.
  void write_lengths(int32_t* queries, int32_t* keys) const;

  // Copies a tensor like q or k with 0 for idle tokens, which may hold NaN. `to` may be `from`.
  void zero_idle_rows(Role side, int32_t dim, const View& from, const View& to) const;

  // cuDNN does not write the tiles of dbias that causality hides.
  void zero_bias_gradient(const View& dbias, Shape shape) const;

  // Turns cuDNN's lse into the outputs' lse and stats. It also zeroes out where a query sees no key.
  void finish_forward(const View& lse, const Outputs& outputs) const;

  // Turns stats back into cuDNN's lse. A query that sees no key gets +inf, so that all of its weights are 0.
  void restore_lse(const View& stats, const View& lse) const;

 private:
  const Problem& problem_;
  void* stream_;
};

}  // namespace regard::cudnn
