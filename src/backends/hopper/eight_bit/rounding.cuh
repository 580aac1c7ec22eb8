// Helpers for quantising 16-bit values to 8 bits, scaled by their *peak*: the largest magnitude among them. A
// peak that is NaN or infinite gives a unit of NaN, so that the results are NaN too.
#pragma once

#include "arch/cuda/sm90/wgmma_8bit.cuh"

namespace regard::hopper::eight_bit {

using namespace sm90;  // NOLINT(google-build-using-namespace): it is the language that these kernels are in

inline constexpr float largest_int8 = 127;

// The quantisation step that maps `peak` to `largest`. It is never so small that its reciprocal overflows.
// The multiply-add turns an infinite peak into NaN.
REGARD_SM90 float unit_for(float peak, float largest) {
  return larger_magnitude(0x1p-126F, fmaf(peak, 0, peak) * (1 / largest));
}

// Elementwise maximum of magnitudes, for pairs of either 16-bit type. Magnitudes compare as their bits do.
REGARD_SM90 uint32_t larger_magnitudes(uint32_t peaks, uint32_t pair) {
  return __vmaxu2(peaks, pair & 0x7FFF7FFFU);
}

// Eight neighbouring columns of a row.
template <class Element>
struct alignas(8 * sizeof(Element)) Piece {
  static constexpr int columns = 8;
  uint32_t word[2 * sizeof(Element)] = {};

  REGARD_SM90 static Piece load(const Element* first) {
    using Vector = std::conditional_t<sizeof(Element) == 1, uint2, uint4>;
    return bits_as<Piece>(__ldg(reinterpret_cast<const Vector*>(first)));
  }

  REGARD_SM90 float operator[](int column) const { return unpack<Element>(word[column / 2], column % 2); }
};

// Packs byte number `byte` of each of four words into one word.
REGARD_SM90 uint32_t gather_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int byte = 0) {
  const int pick = 0x5140 + byte / 2 * 0x2222;
  return __byte_perm(__byte_perm(a, b, pick), __byte_perm(c, d, pick), 0x5410 + byte % 2 * 0x2222);
}

// Rounds value(column) * factor to int8, for eight columns.
template <class Value>
REGARD_SM90 uint2 pack_int8(Value value, float factor) {
  const auto bits = [&](int column) { return __float_as_uint(fmaf(value(column), factor, integer_bias)); };
  return {gather_bytes(bits(0), bits(1), bits(2), bits(3)), gather_bytes(bits(4), bits(5), bits(6), bits(7))};
}

}  // namespace regard::hopper::eight_bit
