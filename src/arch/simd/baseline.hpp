// The primitives in portable form. They are templates so that an instruction set's plain function wins.
#pragma once

#include "arch/simd/vector.hpp"

namespace regard::simd::REGARD_ISA {

template <class = void>
REGARD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return a * b + c;
}

// NaN where b is. Where only a is, either operand.
template <class = void>
REGARD_INLINE Floats larger(Floats a, Floats b) {
  return a > b ? a : b;
}

template <class = void>
REGARD_INLINE WideProduct multiply_wide(Bits a, uint32_t b) {
  return {a * b,
          generate<Bits>([&](int lane) { return static_cast<uint32_t>(uint64_t{a[lane]} * b >> 32); })};
}

// Fewer bytes than a vector has. A load fills the rest with zeros.
template <class = void>
REGARD_INLINE Bits load_bytes(const void* from, int bytes) {
  Bits value{};
  __builtin_memcpy(&value, from, bytes);
  return value;
}

template <class = void>
REGARD_INLINE void store_bytes(void* to, Bits value, int bytes) {
  __builtin_memcpy(to, &value, bytes);
}

template <class = void>
REGARD_INLINE Bits zero_extend(Halves x) {
  return __builtin_convertvector(x, Bits);
}

template <class = void>
REGARD_INLINE Floats from_float16(Halves x) {
  const Bits wide = zero_extend(x);
  const Bits size = wide & 0x7FFFU;
  const Floats subnormal = __builtin_convertvector(bits_as<Ints>(size), Floats) * 0x1p-24F;
  const Bits normal = (size << 13) + (size >= 0x7C00U ? splat(0x70000000U) : splat(0x38000000U));
  return bits_as<Floats>((wide ^ size) << 16 | (size < 0x400U ? bits_as<Bits>(subnormal) : normal));
}

template <class = void>
REGARD_INLINE Halves to_float16(Floats x) {
  return generate<Halves>([&](int lane) { return Float16::from(x[lane]).bits; });
}

// Bit n is lane n of a comparison's result.
template <class = void>
REGARD_INLINE uint32_t lane_bits(Ints condition) {
  return reduce(condition & 1 << lane_numbers(), [](Ints a, Ints b) { return a | b; });
}

// Lane n is a's where bit n is set, and else b's.
template <class = void>
REGARD_INLINE Floats select_by_bits(uint32_t bits, Floats a, Floats b) {
  return (splat(bits) & bits_as<Bits>(1 << lane_numbers())) != 0 ? a : b;
}

// Bit n is set where byte n is not 0, for up to 64 bytes.
template <class = void>
REGARD_INLINE uint64_t nonzero_bytes(const uint8_t* bytes, int count) {
  constexpr uint64_t low_sevens = 0x7F7F7F7F7F7F7F7FU;
  uint64_t bits = 0;
  int n = 0;
  for (; n + 8 <= count; n += 8) {
    const auto eight = load<uint64_t>(bytes + n);
    const uint64_t tops = (((eight & low_sevens) + low_sevens) | eight) & ~low_sevens;
    bits |= (tops * 0x0002040810204081U >> 56) << n;  // the product lines the eight top bits up
  }
  for (; n < count; ++n) bits |= static_cast<uint64_t>(bytes[n] != 0) << n;
  return bits;
}

}  // namespace regard::simd::REGARD_ISA
