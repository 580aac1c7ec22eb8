// The floors of forward mode and of the second pass. docs/accuracy.md derives each term.
#include "conformance/accuracy.hpp"

namespace regard::conformance {
namespace {

Matrix<float> sizes_of(Matrix<float> matrix) {
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    for (float& value : matrix[row]) value = std::abs(value);
  }
  return matrix;
}

// The standard deviation of the tangents of a row's scores, weighted by P.
double spread_of(const Block& block, const Steps<double>& steps, int64_t row) {
  double squares = steps.sink_weight[row] * square(block.tsink - steps.tlse[row]);
  for (int64_t j = 0; j < block.keys(); ++j) squares += steps.weights[row][j] * square(steps.centred[row][j]);
  return std::sqrt(squares);
}

}  // namespace

// The mean error of the float32 tangents of a row's scores, weighted by P.
double RoundingAnalysis::tangent_error(const Block& block, const Steps<double>& steps, int64_t row) const {
  const double scale = std::abs(spec_.scale_or_default());
  const double q = scale * size_of(block.q[row]).norm;
  const double tq = scale * size_of(block.tq[row]).norm;
  double sum = 0;
  for (int64_t j = 0; j < block.keys(); ++j) {
    if (!block.sees(row, j)) continue;
    const double slope = spec_.softcap ? 2 * approximation + score_errors_[row][j] / *spec_.softcap : 0;
    sum += steps.weights[row][j] * (w * ((tq * k_sizes_[j].norm + q * tk_sizes_[j].norm) / 2 +
                                         2 * std::abs(steps.centred[row][j] + steps.tlse[row])) +
                                    slope * std::abs(steps.ts[row][j]));
  }
  return sum;
}

void RoundingAnalysis::analyse_tangents(const Block& block, const Steps<double>& steps,
                                        const Matrix<float>& weight_errors, Carried& carried) const {
  for (int64_t row = 0; row < block.rows(); ++row) {
    const double spread = spread_of(block, steps, row);
    const double tangent = 4 * tangent_error(block, steps, row);
    const double common = approximation + w * std::sqrt(block.keys()) / 4;
    const double mean =
        carried.tlse.emplace_back(tangent + carried.lse[row] * spread + common * std::abs(steps.tlse[row]));
    const double centred = tangent + 2 * precision_.roundoff * spread;
    double squares = 0;
    for (int64_t j = 0; j < block.keys(); ++j) {
      const double kept = steps.kept[row][j];
      squares += square((term_error(steps.tkept[row][j], weight_errors[row][j]) + kept * centred) *
                        v_sizes_[j].largest) +
                 square(term_error(kept, weight_errors[row][j]) * tv_sizes_[j].largest);
    }
    double out = 0;
    for (const double value : steps.out[row]) out = std::max(out, std::abs(value));
    carried.tout.push_back(std::sqrt(squares) + mean * out);
  }
}

// The error of dot(dout, tout). It is formed as `delta_error` is, plus the error that tout carries.
double RoundingAnalysis::tdelta_error(const Block& block, const Steps<double>& steps, const Carried& carried,
                                      int64_t row) const {
  double terms = 0;
  double values = 0;
  for (int64_t d = 0; d < spec_.dim_v; ++d) terms += square(block.dout[row][d] * steps.tout[row][d]);
  for (int64_t j = 0; j < block.keys(); ++j) values += square(steps.kept[row][j] * tv_sizes_[j].norm);
  const double dout = size_of(block.dout[row]).norm;
  return 2 * precision_.roundoff * std::sqrt(terms) +
         dout * (2 * precision_.underflow + approximation * std::sqrt(values) + carried.tout[row] / 2) +
         w * std::sqrt(spec_.dim_v) * std::abs(steps.tdelta[row]);
}

void RoundingAnalysis::analyse_second(const Block& block, const Steps<double>& steps,
                                      const Matrix<float>& weight_errors, Carried& carried) {
  const double scale = std::abs(spec_.scale_or_default());
  Matrix<float> ds_shared(block.rows(), block.keys());
  Matrix<float> tds_shared = carried.dx_shared = carried.dx_independent = ds_shared;
  std::vector<double> dq_squares(block.rows());
  for (int64_t row = 0; row < block.rows(); ++row) {
    const double delta = delta_error(block, steps, row);
    const double tdelta = tdelta_error(block, steps, carried, row);
    const double mean = carried.tlse[row];
    const double q = size_of(block.q[row]).largest;
    const double tq = size_of(block.tq[row]).largest;
    const double dout = size_of(block.dout[row]).largest;
    for (int64_t j = 0; j < block.keys(); ++j) {
      if (!block.sees(row, j)) continue;
      const double relative = weight_errors[row][j];
      const double weight = steps.weights[row][j];
      const double shared =
          weight * (std::abs(steps.centred[row][j]) * delta + tdelta) + std::abs(steps.dx[row][j]) * mean;
      const double bend = spec_.softcap ? 2 * std::abs(steps.ts[row][j]) / *spec_.softcap : 0;
      const double slope = scale * exact_.cap_slope(steps.scores[row][j]);
      const double ds = term_error(steps.ds[row][j], relative);
      const double tds = term_error(steps.tds[row][j], relative);
      carried.dx_shared[row][j] = static_cast<float>(shared);
      carried.dx_independent[row][j] =
          static_cast<float>(term_error(steps.tdx[row][j], relative + 2 * precision_.roundoff));
      ds_shared[row][j] = static_cast<float>(slope * weight * delta);
      tds_shared[row][j] = static_cast<float>(slope * (shared + bend * weight * delta));
      dq_squares[row] += square(tds * k_sizes_[j].largest) + square(ds * tk_sizes_[j].largest);
      dk_squares_[j] += square(tds * q) + square(ds * tq);
      dv_squares_[j] +=
          square((term_error(steps.tkept[row][j], relative) + steps.kept[row][j] * mean) * dout);
    }
    const double sink_error = carried.lse[row] + w * std::sqrt(spec_.batch * spec_.sq);
    carried.dsink_independent.push_back(steps.sink_weight[row] *
                                        (2 * (std::abs(block.tsink - steps.tlse[row]) * delta + tdelta) +
                                         mean * std::abs(steps.delta[row]) +
                                         sink_error * std::abs(steps.sink_delta[row])));
  }
  add_transposed_product(tds_shared, sizes_of(block.q), dk_shared_);
  add_transposed_product(ds_shared, sizes_of(block.tq), dk_shared_);
  carried.dq = product(tds_shared, sizes_of(keys_.k)) + product(ds_shared, sizes_of(keys_.tk));
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (float& error : carried.dq[row]) error += static_cast<float>(std::sqrt(dq_squares[row]));
  }
}

}  // namespace regard::conformance
