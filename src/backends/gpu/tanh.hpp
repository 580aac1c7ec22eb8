#pragma once

#include "arch/kernel.hpp"

namespace regard::gpu {

// To a few units in the last place, where the hardware's own has only eleven bits.
template <class Arch>
REGARD_DEVICE float tanh_of(float x) {
  const float square = x * x;
  float series = -0.005919774F;
  series = __builtin_fmaf(series, square, 0.020818185F);
  series = __builtin_fmaf(series, square, -0.053790808F);
  series = __builtin_fmaf(series, square, 0.13332012F);
  series = __builtin_fmaf(series, square, -0.33333302F);
  const float near_zero = __builtin_fmaf(series * square, x, x);
  const float elsewhere = __builtin_fmaf(-2, Arch::reciprocal(Arch::exp2(2 * log2_e * x) + 1), 1);
  return square < 0.36F ? near_zero : elsewhere;
}

}  // namespace regard::gpu
