// Elementary functions. The polynomials are minimax fits for relative error.
#pragma once

#include REGARD_ISA_HEADER

namespace regard::simd::REGARD_ISA {

// Coefficients from the constant one up.
template <class... Higher>
REGARD_INLINE Floats polynomial(Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

// unit * 2^x, for x from -0.5 to 0.5.
template <int unit>
REGARD_INLINE Floats power_of_two(Floats x) {
  const auto with = [x](auto... coefficients) { return polynomial(x, unit, unit * coefficients...); };
  if constexpr (isa == Isa::avx2 || isa == Isa::avx512_bf16) {  // within 1e-7
    return with(0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151765F, 0.00132647424F);
  } else {  // within 2e-9
    return with(0.693147182F, 0.240226477F, 0.0555033237F, 0.00961843692F, 0.00133988785F, 0.000153533751F);
  }
}

// For x < 88. Exactly 1 at 0, exactly 0 below -87 and at -inf, and never subnormal. NaN stays NaN.
REGARD_INLINE Floats exponential(Floats x) {
  // Floats near this number are 1 apart, so adding it rounds to a whole number.
  constexpr float rounder = 0x1.8p23F;
#ifdef __AVX512F__
  const Floats whole = multiply_add(x, splat(log2_e), splat(rounder)) - rounder;
  return times_power_of_two(power_of_two<1>(multiply_add(x, splat(log2_e), -whole)), whole);
#else
  // The sum's last bits are the exponent field of 2^(whole - 1). At the lowest x that field is 0.
  x = larger(splat(-87.3F), x);
  const Floats sum = multiply_add(x, splat(log2_e), splat(rounder + 126));
  const Floats fraction = multiply_add(x, splat(log2_e), rounder + 126 - sum);
  return power_of_two<2>(fraction) * bits_as<Floats>(bits_as<Bits>(sum) << 23);
#endif
}

REGARD_INLINE Floats hyperbolic_tangent(Floats x) {
  const Bits sign = bits_as<Bits>(x) & 0x80000000U;
  const auto size = bits_as<Floats>(bits_as<Bits>(x) ^ sign);
  const Floats decay = exponential(-2 * size);
  const Floats far = 1 - (decay + decay) / (1 + decay);
  // Near 0 that subtraction loses its digits, so a series serves there.
  const Floats square = x * x;
  const Floats series =
      polynomial(square, -0.333332807F, 0.133314416F, -0.0537397005F, 0.0206390414F, -0.00570493331F);
  return size < 0.625F ? multiply_add(series, square * x, x) : bits_as<Floats>(bits_as<Bits>(far) | sign);
}

}  // namespace regard::simd::REGARD_ISA
