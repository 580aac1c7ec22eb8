// The primitives of baseline.hpp that AVX2, FMA and F16C do better.
#pragma once

#include <immintrin.h>

#include "arch/simd/baseline.hpp"

namespace regard::simd::REGARD_ISA {

REGARD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
REGARD_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }

REGARD_INLINE WideProduct multiply_wide(Bits a, uint32_t b) {
  const auto even = bits_as<__m256i>(a);
  const auto factor = bits_as<__m256i>(splat(b));
  return join_products(bits_as<Bits>(_mm256_mul_epu32(even, factor)),
                       bits_as<Bits>(_mm256_mul_epu32(_mm256_srli_epi64(even, 32), factor)));
}

REGARD_INLINE Bits zero_extend(Halves x) { return bits_as<Bits>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x))); }
REGARD_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }

REGARD_INLINE Halves to_float16(Floats x) {
  return bits_as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

REGARD_INLINE uint32_t lane_bits(Ints condition) { return _mm256_movemask_ps(bits_as<Floats>(condition)); }

REGARD_INLINE uint64_t nonzero_bytes(const uint8_t* bytes, int count) {
  if (count < 64) return nonzero_bytes<>(bytes, count);
  const auto zeros = [&](int first) {
    return static_cast<uint32_t>(
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(load<__m256i>(bytes + first), __m256i{})));
  };
  return ~(uint64_t{zeros(32)} << 32 | zeros(0));
}

}  // namespace regard::simd::REGARD_ISA
