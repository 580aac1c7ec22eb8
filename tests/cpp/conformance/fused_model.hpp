// A scalar model of a tensor-core kernel's arithmetic, to try the accuracy rule on.
#pragma once

#include "conformance/inputs.hpp"

namespace regard::conformance {

enum class Shortcut : uint8_t {
  none,
  truncated_weights,  // P is cut to 16 bits, not rounded
  narrow_sums,        // out is summed in the input type
  tf32_scores,        // q and k keep 11 bits
  rough_exp,          // good to 2^-13
  lse_for_backward,   // backward has one float32 lse in place of a maximum and a sum
  stale_sum,          // the sum of weights is not rescaled when the maximum grows a little
  never_promoted,     // with 8-bit products, the short accumulator holds the whole sum
  uncentred_keys,     // precision 8bit leaves k's mean in
};

// Online softmax over tiles, float32 sums, an approximate exp2, P and dS rounded to the input type, and
// rowsum(dout * out) taken from the rounded out. With 8-bit products it rounds as they do, but on other grids
// than the baseline's. It knows no score function.
ByField<Tensor> run_fused_model(const Inputs& inputs, Shortcut shortcut);

}  // namespace regard::conformance
