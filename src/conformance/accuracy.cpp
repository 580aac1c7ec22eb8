#include "conformance/accuracy.hpp"

#include "conformance/eight_bits.hpp"

namespace regard::conformance {
namespace {

// A bias of this size or more rounds the score away in the exact result too, so that rounding is no error.
constexpr double huge_bias = 0x1p14;

// Skips values that are not finite. Those are checked for equality, and must not loosen the others' bound.
void raise_to(double& largest, double value) {
  if (std::isfinite(value) && value > largest) largest = value;
}

}  // namespace

Bound bound_of(Field result, DType type, const Evidence& evidence) {
  const Precision precision = precision_of(type);
  const double relative = is_score(result) ? approximation : 0;
  const double roundoff = is_score(result) ? 0 : precision.roundoff;
  double baseline = 0;
  double floor = 0;
  for (size_t n = 0; n < evidence.exact.size(); ++n) {
    const double exact = evidence.exact[n];
    raise_to(baseline, std::abs(rounded(type, evidence.baseline[n]) - exact) - relative * std::abs(exact));
    raise_to(floor, roundoff * std::abs(exact) + evidence.carried[n]);
  }
  return {(is_derivative(result) ? 3 : 2) * baseline + floor + precision.underflow, relative};
}

RoundingAnalysis::RoundingAnalysis(const Case& spec, const KeyHead& keys, const Unfused<double>& exact)
    : spec_(spec),
      keys_(keys),
      exact_(exact),
      precision_(precision_of(spec.dtype)),
      dk_shared_(exact.dk().rows(), spec.dim),
      dk_squares_(keys.k.rows()),
      dv_squares_(keys.k.rows()) {
  for (int64_t j = 0; j < keys.k.rows(); ++j) {
    k_sizes_.push_back(size_of(keys.k[j]));
    v_sizes_.push_back(size_of(keys.v[j]));
  }
  for (int64_t j = 0; j < keys.tk.rows(); ++j) {
    tk_sizes_.push_back(size_of(keys.tk[j]));
    tv_sizes_.push_back(size_of(keys.tv[j]));
  }
  if (spec.has_eight_bit_products()) measure_eight_bit_inputs();
}

RoundingAnalysis::Size RoundingAnalysis::size_of(std::span<const float> row) {
  Size size;
  for (const float value : row) {
    size.norm += square(value);
    size.largest = std::max<double>(size.largest, std::abs(value));
  }
  size.norm = std::sqrt(size.norm);
  return size;
}

void RoundingAnalysis::measure_eight_bit_inputs() {
  v_imbalance_ = eight_bits::imbalance_of(keys_.v);
  if (!spec_.eight_bit_precision) return;
  eight_bits::RoundedKeys rounded = eight_bits::rounded_keys(spec_, keys_.k);
  k_steps_ = std::move(rounded.steps);
  for (int64_t j = 0; j < keys_.k.rows(); ++j) centred_k_norms_.push_back(size_of(rounded.values[j]).norm);
}

// The error of each scaled dot product.
Matrix<float> RoundingAnalysis::product_errors(const Block& block, const Steps<double>& steps) const {
  const double scale = std::abs(spec_.scale_or_default());
  const auto dim = static_cast<double>(spec_.dim);
  Matrix<float> errors(block.rows(), block.keys());
  for (int64_t row = 0; row < block.rows(); ++row) {
    const double q_norm = size_of(block.q[row]).norm;
    const double q_step = eight_bits::int8_step(block.q[row]);
    for (int64_t j = 0; j < block.keys(); ++j) {
      const double size = std::abs((spec_.function.given() ? steps.arguments : steps.scores)[row][j]);
      const double reach = scale * q_norm * k_sizes_[j].norm;
      double error = w * (reach / 2 + 2 * size);
      if (spec_.e4m3_queries && reach > 0)
        error += eight_bits::accumulator_error(dim, size / reach) * std::max(size, reach / std::sqrt(dim));
      if (spec_.eight_bit_precision)
        error +=
            scale * std::sqrt((square(q_step * centred_k_norms_[j]) + square(k_steps_[j] * q_norm)) / 12);
      errors[row][j] = static_cast<float>(error);
    }
  }
  return errors;
}

// Sets `score_errors_` to the error of each float32 score, after the function, the bias and ALiBi.
void RoundingAnalysis::find_score_errors(const Block& block, const Steps<double>& steps, Carried& carried) {
  score_errors_ = product_errors(block, steps);
  if (spec_.function.given()) carried.derivatives = {block.rows(), block.keys()};
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (int64_t j = 0; j < block.keys(); ++j) {
      float& error = score_errors_[row][j];
      if (spec_.function.given() && block.sees(row, j)) {
        const auto errors = block.function.errors_at(steps.arguments[row][j], error, block.place(row, j));
        error = static_cast<float>(errors.value + 2 * w * std::abs(steps.scores[row][j]));
        carried.derivatives[row][j] = static_cast<float>(errors.derivative);
      }
      const double bias = std::abs(block.bias[row][j]);
      error += static_cast<float>(w * ((bias < huge_bias ? bias : 0) + std::abs(block.penalty[row][j])));
    }
  }
}

// The mean of a row's score errors, weighted by P.
double RoundingAnalysis::score_error(const Block& block, const Steps<double>& steps, int64_t row) const {
  double sum = steps.sink_weight[row] == 0 ? 0 : w * steps.sink_weight[row] * std::abs(block.sink);
  for (int64_t j = 0; j < block.keys(); ++j) sum += steps.weights[row][j] * score_errors_[row][j];
  return sum;
}

// The error that 8-bit products add to a row of out: from rounding its largest weight, which the baseline
// holds exactly, and from the tensor cores' short accumulator.
double RoundingAnalysis::eight_bit_error(const Steps<double>& steps, int64_t row, int64_t top,
                                         int64_t seen) const {
  double largest = 0;
  for (const double value : steps.out[row]) largest = std::max(largest, std::abs(value));
  const auto terms = static_cast<double>(std::min(seen, eight_bits::keys_between_promotions));
  return eight_bits::weight_roundoff * steps.kept[row][top] * v_sizes_[top].largest +
         eight_bits::accumulator_error(terms, v_imbalance_) * largest;
}

// The error of dot(dout, v) - delta: from the rounding of out, and from two float32 sums that should cancel.
double RoundingAnalysis::delta_error(const Block& block, const Steps<double>& steps, int64_t row) const {
  double terms = 0;
  double values = 0;
  for (int64_t d = 0; d < spec_.dim_v; ++d) terms += square(block.dout[row][d] * steps.out[row][d]);
  for (int64_t j = 0; j < block.keys(); ++j) values += square(steps.kept[row][j] * v_sizes_[j].norm);
  const double dout = size_of(block.dout[row]).norm;
  const double from_out = 2 * (precision_.roundoff * std::sqrt(terms) + precision_.underflow * dout);
  return from_out + approximation * (dout * std::sqrt(values) + std::abs(block.dlse[row])) +
         w * std::sqrt(spec_.dim_v) * std::abs(steps.delta[row]);
}

// The error of an element of P or dS as it enters a matrix product, underflow included.
double RoundingAnalysis::term_error(double term, double relative) const {
  return std::abs(term) * relative + std::min(std::abs(term), precision_.underflow);
}

Carried RoundingAnalysis::run(const Block& block, const Steps<double>& steps) {
  Carried carried;
  find_score_errors(block, steps, carried);
  Matrix<float> weight_errors(block.rows(), block.keys());  // relative
  for (int64_t row = 0; row < block.rows(); ++row) {
    const double score = score_error(block, steps, row);
    const auto seen = std::ranges::count_if(steps.weights[row], [](double weight) { return weight != 0; });
    const double common = approximation + w * std::sqrt(seen) / 4;
    double squares = 0;
    for (int64_t j = 0; j < block.keys(); ++j) {
      weight_errors[row][j] = static_cast<float>(common + score * (1 - steps.weights[row][j]));
      squares += square(term_error(steps.kept[row][j], weight_errors[row][j]) * v_sizes_[j].largest);
    }
    carried.lse.push_back(4 * (score + common));
    const int64_t top = std::ranges::max_element(steps.weights[row]) - steps.weights[row].begin();
    const bool in_eight_bits = spec_.has_eight_bit_products() && seen != 0;
    carried.out.push_back(std::sqrt(squares) + (in_eight_bits ? eight_bit_error(steps, row, top, seen) : 0));
    carried.max_score.push_back(seen == 0 ? 0 : 4 * score_errors_[row][top]);
  }
  if (spec_.has_tangents()) analyse_tangents(block, steps, weight_errors, carried);
  if (spec_.has_backward() && spec_.has_tangents()) analyse_second(block, steps, weight_errors, carried);
  if (spec_.has_backward() && !spec_.has_tangents()) analyse_backward(block, steps, weight_errors, carried);
  return carried;
}

void RoundingAnalysis::analyse_backward(const Block& block, const Steps<double>& steps,
                                        const Matrix<float>& weight_errors, Carried& carried) {
  const double scale = std::abs(spec_.scale_or_default());
  Matrix<float> ds_shared(block.rows(), block.keys());
  Matrix<float> q_sizes = block.q;
  std::vector<double> dq_squares(block.rows());
  carried.dx_shared = carried.dx_independent = ds_shared;
  for (int64_t row = 0; row < block.rows(); ++row) {
    const double delta = delta_error(block, steps, row);
    const double q = size_of(block.q[row]).largest;
    const double dout = size_of(block.dout[row]).largest;
    for (float& value : q_sizes[row]) value = std::abs(value);
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      const double relative = weight_errors[row][j];
      const double shared = steps.weights[row][j] * delta;
      const double factor = scale * exact_.cap_slope(steps.scores[row][j]);
      double ds = term_error(steps.ds[row][j], relative);
      if (spec_.function.given()) ds += factor * std::abs(steps.dx[row][j]) * carried.derivatives[row][j];
      carried.dx_shared[row][j] = static_cast<float>(shared);
      carried.dx_independent[row][j] =
          static_cast<float>(term_error(steps.dx[row][j], relative + 2 * precision_.roundoff));
      ds_shared[row][j] =
          static_cast<float>(shared * factor * (spec_.function.given() ? steps.slopes[row][j] : 1));
      dq_squares[row] += square(ds * k_sizes_[j].largest);
      dk_squares_[j] += square(ds * q);
      dv_squares_[j] += square(term_error(steps.kept[row][j], relative) * dout);
    }
    const double sink_error = carried.lse[row] + w * std::sqrt(spec_.batch * spec_.sq);
    carried.dsink_independent.push_back(steps.sink_weight[row] *
                                        (2 * delta + sink_error * std::abs(steps.delta[row])));
  }
  carried.dq = product(ds_shared, keys_.k);
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (float& error : carried.dq[row])
      error = std::abs(error) + static_cast<float>(std::sqrt(dq_squares[row]));
    for (float& error : ds_shared[row]) error = std::abs(error);
  }
  add_transposed_product(ds_shared, q_sizes, dk_shared_);
}

double RoundingAnalysis::dk(int64_t key, int64_t column) const {
  return dk_shared_[key][column] + std::sqrt(dk_squares_[key]);
}

double RoundingAnalysis::dv(int64_t key) const { return std::sqrt(dv_squares_[key]); }

}  // namespace regard::conformance
