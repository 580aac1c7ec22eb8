#include "conformance/unfused.hpp"

#include <cmath>
#include <numeric>

#include "conformance/eight_bits.hpp"
#include "conformance/precision.hpp"

namespace regard::conformance {
namespace {

float stored(DType type, float value) { return rounded(type, value); }
double stored(DType /*type*/, double value) { return value; }

// Whether a row with this largest score overflows in the type, or loses its scores to rounding.
bool too_coarse(DType type, double largest) {
  return std::abs(largest) * precision_of(type).roundoff >= 0.25;
}

}  // namespace

template <class Real>
Unfused<Real>::Unfused(const Case& spec, const KeyHead& keys)
    : spec_(spec),
      scale_(spec.scale_or_default()),
      cap_(static_cast<float>(spec.softcap.value_or(0))),
      k_(keys.k),
      v_(keys.v),
      k_transposed_(k_.transposed()),
      tk_(keys.tk),
      tv_(keys.tv) {
  if (is_baseline && spec.eight_bit_precision) {
    eight_bits::RoundedKeys rounded = eight_bits::rounded_keys(spec, keys.k);
    k_transposed_ = Matrix<Real>(rounded.values.transposed());
    k_mean_ = std::move(rounded.mean);
    v_ = Matrix<Real>(eight_bits::rounded_values(keys.v));
  }
  if (!spec.has_backward()) return;
  v_transposed_ = v_.transposed();
  dk_ = Matrix<Real>(k_.rows(), spec.dim);
  dv_ = Matrix<Real>(v_.rows(), spec.dim_v);
}

template <class Real>
Real Unfused<Real>::cap_slope(Real score) const {
  if (cap_ == 0) return 1;
  const Real squashed = std::tanh(score / cap_);
  return 1 - squashed * squashed;
}

template <class Real>
Matrix<Real> Unfused<Real>::dot_products(const Block& block) const {
  if (k_mean_.empty()) return product(Matrix<Real>(block.q), k_transposed_);
  Matrix<Real> products = product(Matrix<Real>(eight_bits::rounded_queries(block.q).values), k_transposed_);
  for (int64_t row = 0; row < block.rows(); ++row) {
    const Real with_mean = std::inner_product(k_mean_.begin(), k_mean_.end(), block.q[row].begin(), Real{0});
    for (Real& value : products[row]) value += with_mean;
  }
  return products;
}

template <class Real>
void Unfused<Real>::apply_function(const Block& block, Steps<Real>& steps) const {
  steps.arguments = steps.scores;
  steps.slopes = Matrix<Real>(block.rows(), block.keys());
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      const FormulaEvaluator::Result& result =
          block.function.at(steps.arguments[row][j], block.place(row, j));
      steps.scores[row][j] = static_cast<Real>(result.value);
      steps.slopes[row][j] = static_cast<Real>(result.slope);
    }
  }
}

// Writes a row's scores, after the cap and the bias, to `weights`. Returns the largest; NaN wins.
template <class Real>
Real Unfused<Real>::softmax_inputs(const Block& block, int64_t row, DType type, Steps<Real>& steps) const {
  const bool has_terms = spec_.bias.given() || spec_.relative_bias.given() || spec_.slopes != Slopes::none;
  Real largest = -infinity;
  for (int64_t j = 0; j < block.keys(); ++j) {
    Real x = -infinity;
    if (block.sees(row, j)) {
      x = stored(type, steps.scores[row][j]);
      if (cap_ != 0) x = stored(type, cap_ * std::tanh(x / cap_));
      if (has_terms)
        x = stored(type, Real{static_cast<float>(x) + block.bias[row][j] - block.penalty[row][j]});
    }
    steps.weights[row][j] = x;
    if (x > largest || std::isnan(x)) largest = x;
  }
  return largest;
}

template <class Real>
void Unfused<Real>::softmax(const Block& block, int64_t row, Steps<Real>& steps) const {
  const DType type = spec_.dtype;
  Real largest = softmax_inputs(block, row, type, steps);
  if (is_baseline && too_coarse(type, largest)) {
    largest = softmax_inputs(block, row, DType::float32, steps);
  }
  steps.max_score.push_back(largest);
  largest = std::max<Real>(largest, block.sink);

  const auto exponential = [&](Real x) { return x == -infinity ? 0 : std::exp(x - largest); };
  double sum = exponential(block.sink);
  for (Real& weight : steps.weights[row]) sum += weight = exponential(weight);
  const auto inverse = static_cast<Real>(sum == 0 ? 0 : 1 / sum);
  steps.lse.push_back(largest + static_cast<Real>(std::log(sum)));
  steps.sink_weight.push_back(exponential(block.sink) * inverse);
  for (int64_t j = 0; j < block.keys(); ++j) {
    Real& weight = steps.weights[row][j];
    if (is_baseline && spec_.has_eight_bit_products())
      weight = eight_bits::rounded_weight(static_cast<float>(weight));
    weight = stored(type, weight * inverse);
    steps.kept[row][j] = spec_.dropout > 0 ? stored(type, weight * block.keep[row][j]) : weight;
  }
}

// `dx` arrives holding dot(dout, v).
template <class Real>
void Unfused<Real>::softmax_backward(const Block& block, int64_t row, Steps<Real>& steps) const {
  const DType type = spec_.dtype;
  const std::span<Real> dx = steps.dx[row];
  double sum = 0;
  for (int64_t j = 0; j < block.keys(); ++j) {
    dx[j] = block.sees(row, j) ? stored(type, dx[j] * block.keep[row][j]) : 0;
    sum += steps.weights[row][j] * dx[j];
  }
  const Real delta = steps.delta.emplace_back(static_cast<Real>(sum) - block.dlse[row]);
  for (int64_t j = 0; j < block.keys(); ++j) {
    if (!block.sees(row, j)) continue;
    dx[j] = stored(type, steps.weights[row][j] * (dx[j] - delta));
    const Real slope = spec_.function.given() ? steps.slopes[row][j] : 1;
    steps.ds[row][j] = stored(type, dx[j] * cap_slope(steps.scores[row][j]) * slope * scale_);
  }
}

// The scores' tangents are centred before they are rounded, or a large mean would excuse any error.
template <class Real>
void Unfused<Real>::follow_tangents(const Block& block, Steps<Real>& steps) const {
  steps.ts =
      product(Matrix<Real>(block.tq), k_transposed_) + product(Matrix<Real>(block.q), tk_.transposed());
  steps.centred = steps.tkept = Matrix<Real>(block.rows(), block.keys());
  for (int64_t row = 0; row < block.rows(); ++row) {
    double sum = steps.sink_weight[row];
    double moment = sum * block.tsink;
    for (int64_t j = 0; j < block.keys(); ++j) {
      steps.ts[row][j] *= scale_;
      if (!block.sees(row, j)) continue;
      steps.centred[row][j] = steps.ts[row][j] * cap_slope(steps.scores[row][j]) + block.tbias[row][j];
      sum += steps.weights[row][j];
      moment += double{steps.weights[row][j]} * steps.centred[row][j];
    }
    const Real tlse = steps.tlse.emplace_back(sum == 0 ? 0 : moment / sum);
    for (int64_t j = 0; j < block.keys(); ++j) {
      steps.centred[row][j] -= tlse;
      steps.tkept[row][j] = stored(spec_.dtype, steps.kept[row][j] * steps.centred[row][j]);
    }
  }
  steps.tout = product(steps.tkept, v_) + product(steps.kept, tv_);
}

// Backward's tangent, from its dx and ds. `tdx` begins as dot(dout, tv).
template <class Real>
void Unfused<Real>::second_pass(const Block& block, Steps<Real>& steps) {
  const DType type = spec_.dtype;
  const Matrix<Real> dout(block.dout);
  steps.tdx = product(dout, tv_.transposed());
  steps.tds = Matrix<Real>(block.rows(), block.keys());
  for (int64_t row = 0; row < block.rows(); ++row) {
    const std::span<Real> tdx = steps.tdx[row];
    const Real sink_term = (block.tsink - steps.tlse[row]) * steps.delta[row];
    double sum = -steps.sink_weight[row] * sink_term;
    for (int64_t j = 0; j < block.keys(); ++j) {
      tdx[j] = block.sees(row, j) ? stored(type, tdx[j] * block.keep[row][j]) : 0;
      sum += steps.centred[row][j] * steps.dx[row][j] + steps.weights[row][j] * tdx[j];
    }
    const Real tdelta = steps.tdelta.emplace_back(sum);
    steps.sink_delta.push_back(sink_term + tdelta);
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      const Real dx = steps.dx[row][j];
      const Real bend = cap_ == 0 ? 0 : -2 * std::tanh(steps.scores[row][j] / cap_) / cap_ * steps.ts[row][j];
      tdx[j] = stored(type, steps.centred[row][j] * dx + steps.weights[row][j] * (tdx[j] - tdelta));
      steps.tds[row][j] = stored(type, (tdx[j] + bend * dx) * cap_slope(steps.scores[row][j]) * scale_);
    }
  }
  steps.dq = product(steps.tds, k_) + product(steps.ds, tk_);
  add_transposed_product(steps.tds, Matrix<Real>(block.q), dk_);
  add_transposed_product(steps.ds, Matrix<Real>(block.tq), dk_);
  add_transposed_product(steps.tkept, dout, dv_);
}

template <class Real>
Steps<Real> Unfused<Real>::run(const Block& block) {
  Steps<Real> steps{dot_products(block), {block.rows(), block.keys()}, {block.rows(), block.keys()}};
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (Real& score : steps.scores[row]) score *= scale_;
  }
  if (spec_.function.given()) apply_function(block, steps);
  for (int64_t row = 0; row < block.rows(); ++row) softmax(block, row, steps);
  steps.out = product(steps.kept, v_);
  if (spec_.has_tangents()) follow_tangents(block, steps);
  if (!spec_.has_backward()) return steps;

  const Matrix<Real> dout(block.dout);
  steps.dx = product(dout, v_transposed_);
  steps.ds = Matrix<Real>(block.rows(), block.keys());
  for (int64_t row = 0; row < block.rows(); ++row) softmax_backward(block, row, steps);
  if (spec_.has_tangents()) {
    second_pass(block, steps);
    return steps;
  }
  steps.sink_delta = steps.delta;
  steps.dq = product(steps.ds, k_);
  add_transposed_product(steps.ds, Matrix<Real>(block.q), dk_);
  add_transposed_product(steps.kept, dout, dv_);
  return steps;
}

template class Unfused<float>;
template class Unfused<double>;

}  // namespace regard::conformance
