// Element types, and scalar conversions that round to nearest even.
#pragma once

#include "base/portable.hpp"
#include "regard/regard.h"

namespace regard {

enum class DType : uint8_t {
  absent = REGARD_ABSENT,
  float32 = REGARD_FLOAT32,
  float16 = REGARD_FLOAT16,
  bfloat16 = REGARD_BFLOAT16,
  int32 = REGARD_INT32,
  int64 = REGARD_INT64,
  boolean = REGARD_BOOL,
  e4m3 = REGARD_FLOAT8_E4M3,
};

REGARD_INLINE constexpr int size_of(DType type) {
  if (type == DType::int64) return 8;
  if (type == DType::float32 || type == DType::int32) return 4;
  return type == DType::float16 || type == DType::bfloat16 ? 2 : 1;
}

// Indexed by DType, and spelled as PyTorch and JAX spell them.
inline constexpr const char* dtype_names[] = {"absent", "float32", "float16", "bfloat16",
                                              "int32",  "int64",   "bool",    "float8_e4m3fn"};

constexpr const char* name_of(DType type) { return dtype_names[static_cast<int>(type)]; }

struct BFloat16 {
  static constexpr DType dtype = DType::bfloat16;
  uint16_t bits;

  REGARD_INLINE static BFloat16 from(float value) {
    const auto word = bits_as<uint32_t>(value);
    if ((word & 0x7FFFFFFFU) > 0x7F800000U) return {0x7FFF};
    return {static_cast<uint16_t>((word + 0x7FFFU + (word >> 16 & 1U)) >> 16)};
  }

  REGARD_INLINE float value() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  static constexpr DType dtype = DType::float16;
  uint16_t bits;

  REGARD_INLINE static Float16 from(float value) {
    const uint32_t sign = bits_as<uint32_t>(value) >> 16 & 0x8000U;
    const uint32_t size = bits_as<uint32_t>(value) & 0x7FFFFFFFU;
    if (size >= 0x47800000U) return {static_cast<uint16_t>(size > 0x7F800000U ? 0x7FFFU : sign | 0x7C00U)};
    if (size < 0x38800000U) {
      // The result is subnormal. A float near 0.5 has the same last place, 2^-24, so adding 0.5 rounds it.
      return {static_cast<uint16_t>(sign | (bits_as<uint32_t>(bits_as<float>(size) + 0.5F) & 0x7FFU))};
    }
    return {static_cast<uint16_t>(sign | (size - 0x38000000U + 0xFFFU + (size >> 13 & 1U)) >> 13)};
  }

  REGARD_INLINE float value() const {
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t size = bits & 0x7FFFU;
    if (size < 0x400U) return bits_as<float>(sign | bits_as<uint32_t>(static_cast<float>(size) * 0x1p-24F));
    return bits_as<float>(sign | ((size << 13) + (size >= 0x7C00U ? 0x70000000U : 0x38000000U)));
  }
};

// e4m3. It has no infinity, so larger values saturate.
struct Float8 {
  static constexpr DType dtype = DType::e4m3;
  static constexpr float float16_unit = 256;
  uint8_t bits;

  REGARD_INLINE static Float8 from(float value) {
    const uint32_t sign = bits_as<uint32_t>(value) >> 24 & 0x80U;
    const uint32_t size = bits_as<uint32_t>(value) & 0x7FFFFFFFU;
    if (size >= 0x43E00000U) return {static_cast<uint8_t>(size > 0x7F800000U ? 0x7FU : sign | 0x7EU)};
    if (size < 0x3C800000U)  // subnormal: an addition rounds it, as in Float16
      return {static_cast<uint8_t>(sign | (bits_as<uint32_t>(bits_as<float>(size) + 0x1p14F) & 0xFU))};
    return {static_cast<uint8_t>(sign | (size - 0x3C000000U + 0x7FFFFU + (size >> 20 & 1U)) >> 20)};
  }

  // Each 16-bit lane has an e4m3 value in its high byte, and becomes the float16 of that value divided by
  // `float16_unit`. `ones` has 1 in each lane. Only NaN's code carries in the addition, which then sets the
  // top bit of the exponent.
  template <class Halves, class Mask>
  REGARD_INLINE static Halves to_float16(Halves halves, Mask ones) {
    const Halves size = halves & Mask(0x7F00 * ones);
    const Halves nan = (size + Mask(0x0100 * ones)) & Mask(0x8000 * ones);
    return (halves & Mask(0x8000 * ones)) | (size | nan) >> 1;
  }

  // Converts a word's bytes numbered `low` and `high` in that way, into the result's low and high half.
  REGARD_INLINE static uint32_t to_float16_pair(uint32_t word, int low, int high) {
    return to_float16((word >> 8 * low & 0xFFU) << 8 | (word >> 8 * high) << 24, 0x10001U);
  }

  REGARD_INLINE float value() const {
    return Float16{static_cast<uint16_t>(to_float16_pair(bits, 0, 1))}.value() * float16_unit;
  }
};

}  // namespace regard
