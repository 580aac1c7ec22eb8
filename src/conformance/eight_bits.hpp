// The roundings of 8-bit products, as the accuracy rule allows them. docs/accuracy.md states each.
#pragma once

#include "conformance/matrix.hpp"
#include "conformance/tensor.hpp"

namespace regard::conformance::eight_bits {

inline constexpr double weight_roundoff = 0x1p-4;  // e4m3's

// The tensor cores' sum of e4m3 products is cut to this many bits after its first.
inline constexpr int accumulator_bits = 13;
inline constexpr int64_t keys_between_promotions = 1024;

// Rounds a weight to e4m3. The row's largest weight must be 1.
float rounded_weight(float weight);

// The error of one short accumulator, relative to its sum. `imbalance` is the mean of its terms' signs.
double accumulator_error(double terms, double imbalance);

// The largest imbalance of any of v's columns.
double imbalance_of(const Matrix<float>& v);

// The rest is what precision 8bit does to 16-bit inputs.
struct Int8Rows {
  Matrix<float> values;      // rounded, and times their steps again
  std::vector<float> steps;  // for each row
};

struct RoundedKeys : Int8Rows {
  std::vector<float> mean;  // subtracted from `values` before rounding
};

float int8_step(std::span<const float> row);
Int8Rows rounded_queries(const Matrix<float>& q);
RoundedKeys rounded_keys(const Case& spec, const Matrix<float>& k);
Matrix<float> rounded_values(const Matrix<float>& v);

}  // namespace regard::conformance::eight_bits
