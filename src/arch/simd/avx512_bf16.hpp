// AVX-512 BF16: products of bfloat16 pairs, each pair in one 32-bit lane.
#pragma once

#include "arch/simd/avx512.hpp"

namespace regard::simd::REGARD_ISA {

// Adds both products of each lane to c.
REGARD_INLINE Floats multiply_add(Bits a, Bits b, Floats c) {
  return _mm512_dpbf16_ps(c, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}

// Rounds to nearest even, but flushes subnormals, as the product does anyway.
REGARD_INLINE void store_operands(BFloat16* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }

// Pairs element n of `first` with element n of `second`, for the lower or the upper half of the elements.
REGARD_INLINE Bits interleave(Bits first, Bits second, int half) {
  const Ints sources = (lane_numbers() + half * lanes) * 0x10001 + (2 * lanes << 16);
  return bits_as<Bits>(_mm512_permutex2var_epi16(bits_as<__m512i>(first), bits_as<__m512i>(sources),
                                                 bits_as<__m512i>(second)));
}

}  // namespace regard::simd::REGARD_ISA
