// The primitives of baseline.hpp that AVX-512 (F, BW, DQ and VL) does better.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "arch/simd/baseline.hpp"

namespace regard::simd::REGARD_ISA {

REGARD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
REGARD_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }

// x * 2^n for a whole n, and 0 for n < -125, whatever x is: never a subnormal, where x is near 1.
REGARD_INLINE Floats times_power_of_two(Floats x, Floats n) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, splat(-125.0F), _CMP_NLT_UQ), x, n);
}

REGARD_INLINE WideProduct multiply_wide(Bits a, uint32_t b) {
  const auto even = bits_as<__m512i>(a);
  const auto factor = bits_as<__m512i>(splat(b));
  return join_products(bits_as<Bits>(_mm512_mul_epu32(even, factor)),
                       bits_as<Bits>(_mm512_mul_epu32(_mm512_srli_epi64(even, 32), factor)));
}

REGARD_INLINE Bits load_bytes(const void* from, int bytes) {
  return bits_as<Bits>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
}

REGARD_INLINE void store_bytes(void* to, Bits value, int bytes) {
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, bits_as<__m512i>(value));
}

REGARD_INLINE Bits zero_extend(Halves x) { return bits_as<Bits>(_mm512_cvtepu16_epi32(bits_as<__m256i>(x))); }
REGARD_INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps(bits_as<__m256i>(x)); }

REGARD_INLINE Halves to_float16(Floats x) {
  return bits_as<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

REGARD_INLINE uint32_t lane_bits(Ints condition) { return _mm512_movepi32_mask(bits_as<__m512i>(condition)); }

REGARD_INLINE Floats select_by_bits(uint32_t bits, Floats a, Floats b) {
  return _mm512_mask_blend_ps(static_cast<__mmask16>(bits), b, a);
}

REGARD_INLINE uint64_t nonzero_bytes(const uint8_t* bytes, int count) {
  const auto loaded = bits_as<__m512i>(count == 64 ? load<Bits>(bytes) : load_bytes(bytes, count));
  return _mm512_test_epi8_mask(loaded, loaded);
}

}  // namespace regard::simd::REGARD_ISA
