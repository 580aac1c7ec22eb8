// The arithmetic that semantics/scores.hpp and semantics/softmax.hpp ask for, on a GPU.
#pragma once

#include "arch/kernel.hpp"

namespace regard::gpu {

template <class Arch>
struct Math {
  using Real = float;

  REGARD_DEVICE static float product(float a, float b) { return Arch::product(a, b); }
  REGARD_DEVICE static float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
  REGARD_DEVICE static float add_product(float sum, float a, float b) { return multiply_add(a, b, sum); }
  // The compiler hoists 1 / b, so a tile costs one division.
  REGARD_DEVICE static float quotient(float a, float b) { return product(a, 1 / b); }
  REGARD_DEVICE static float exp(float x) { return Arch::exp2(x * log2_e); }
  REGARD_DEVICE static float log(float x) { return Arch::log(x); }
  REGARD_DEVICE static float reciprocal(float x) { return Arch::reciprocal(x); }

  // Accurate to a few units in the last place. The hardware's tanh has only eleven bits.
  REGARD_DEVICE static float tanh(float x) {
    const float square = x * x;
    float series = -0.005919774F;
    series = multiply_add(series, square, 0.020818185F);
    series = multiply_add(series, square, -0.053790808F);
    series = multiply_add(series, square, 0.13332012F);
    series = multiply_add(series, square, -0.33333302F);
    const float near_zero = multiply_add(series * square, x, x);
    const float elsewhere = multiply_add(-2, reciprocal(Arch::exp2(2 * log2_e * x) + 1), 1);
    return square < 0.36F ? near_zero : elsewhere;
  }
};

}  // namespace regard::gpu
