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
};

REGARD_INLINE constexpr int size_of(DType type) {
  if (type == DType::int64) return 8;
  if (type == DType::float32 || type == DType::int32) return 4;
  return type == DType::float16 || type == DType::bfloat16 ? 2 : 1;
}

constexpr const char* name_of(DType type) {
  constexpr const char* names[] = {"absent", "float32", "float16", "bfloat16", "int32", "int64", "bool"};
  return names[static_cast<int>(type)];
}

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
      // Beside 0.5 a float's last place is a subnormal half's, so the addition does the rounding.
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

}  // namespace regard
