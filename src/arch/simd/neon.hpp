// The primitives of baseline.hpp that 64-bit Arm does better.
#pragma once

#include <arm_neon.h>

#include "arch/simd/baseline.hpp"

namespace regard::simd::REGARD_ISA {

REGARD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
REGARD_INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }

REGARD_INLINE WideProduct multiply_wide(Bits a, uint32_t b) {
  const Bits first = vreinterpretq_u32_u64(vmull_n_u32(vget_low_u32(a), b));
  const Bits second = vreinterpretq_u32_u64(vmull_high_n_u32(a, b));
  return {vuzp1q_u32(first, second), vuzp2q_u32(first, second)};
}

REGARD_INLINE Bits zero_extend(Halves x) { return vmovl_u16(x); }
REGARD_INLINE Floats from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
REGARD_INLINE Halves to_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

}  // namespace regard::simd::REGARD_ISA
