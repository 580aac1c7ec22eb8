#include "conformance/eight_bits.hpp"

#include <cmath>

namespace regard::conformance::eight_bits {
namespace {

constexpr int64_t keys_per_step = 128;

float to_e4m3(float value, float unit) { return unit == 0 ? 0 : Float8::from(value / unit).value() * unit; }

Int8Rows to_int8(Matrix<float> rows, int64_t rows_per_step) {
  std::vector<float> steps;
  for (int64_t first = 0; first < rows.rows(); first += rows_per_step) {
    const int64_t end = std::min(first + rows_per_step, rows.rows());
    float step = 0;
    for (int64_t row = first; row < end; ++row) step = std::max(step, int8_step(rows[row]));
    steps.resize(end, step);
    for (int64_t row = first; row < end && step != 0; ++row) {
      for (float& value : rows[row]) value = std::nearbyint(value / step) * step;
    }
  }
  return {std::move(rows), std::move(steps)};
}

template <class Term>
std::vector<float> column_means(const Matrix<float>& rows, Term term) {
  std::vector<double> sums(rows.columns());
  for (int64_t row = 0; row < rows.rows(); ++row) {
    for (int64_t d = 0; d < rows.columns(); ++d) sums[d] += term(rows[row][d]);
  }
  for (double& sum : sums) sum /= static_cast<double>(std::max<int64_t>(rows.rows(), 1));
  return {sums.begin(), sums.end()};
}

}  // namespace

float rounded_weight(float weight) { return to_e4m3(weight, 0x1p-6F); }

double accumulator_error(double terms, double imbalance) {
  constexpr double terms_per_instruction = 32;
  return std::ldexp(imbalance * terms / 2 + std::sqrt(terms) + terms / terms_per_instruction,
                    -accumulator_bits);
}

double imbalance_of(const Matrix<float>& v) {
  float largest = 0;
  for (const float mean : column_means(v, [](float value) { return value > 0 ? 1 : value < 0 ? -1 : 0; }))
    largest = std::max(largest, std::abs(mean));
  return largest;
}

float int8_step(std::span<const float> row) {
  float largest = 0;
  for (const float value : row) largest = std::max(largest, std::abs(value));
  return largest / 127;
}

Int8Rows rounded_queries(const Matrix<float>& q) { return to_int8(q, 1); }

// k's mean adds the same to all of a row's scores. Softmax ignores that, but a soft cap does not, so under
// a cap the mean stays in k.
RoundedKeys rounded_keys(const Case& spec, const Matrix<float>& k) {
  std::vector<float> mean = column_means(k, [&](float value) { return spec.softcap ? 0 : value; });
  Matrix<float> centred = k;
  for (int64_t j = 0; j < k.rows(); ++j) std::ranges::transform(k[j], mean, centred[j].begin(), std::minus{});
  return {to_int8(std::move(centred), keys_per_step), std::move(mean)};
}

Matrix<float> rounded_values(const Matrix<float>& v) {
  constexpr float largest_e4m3 = 448;
  std::vector<float> units(v.columns());
  for (int64_t j = 0; j < v.rows(); ++j) {
    for (int64_t d = 0; d < v.columns(); ++d) units[d] = std::max(units[d], std::abs(v[j][d]) / largest_e4m3);
  }
  Matrix<float> rounded = v;
  for (int64_t j = 0; j < v.rows(); ++j) std::ranges::transform(v[j], units, rounded[j].begin(), to_e4m3);
  return rounded;
}

}  // namespace regard::conformance::eight_bits
