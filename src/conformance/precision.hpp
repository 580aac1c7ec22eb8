#pragma once

#include "base/dtype.hpp"

namespace regard::conformance {

// Rounding to a type changes x by at most roundoff * |x| + underflow.
struct Precision {
  double roundoff;
  double underflow;
};

// float16 has useful subnormals. The other types' may be flushed to zero.
constexpr Precision precision_of(DType type) {
  if (type == DType::float16) return {0x1p-11, 0x1p-25};
  return {type == DType::bfloat16 ? 0x1p-8 : 0x1p-24, 0x1p-126};
}

// float32's unit roundoff, and the error of one approximate operation: two units in the last place.
inline constexpr double w = precision_of(DType::float32).roundoff;
inline constexpr double approximation = 4 * w;

constexpr double square(double x) { return x * x; }

}  // namespace regard::conformance
