// Attention as separate operations on whole matrices. With doubles it is the truth. With floats, and each
// operation's result rounded to the case's type, it is the baseline of the accuracy rule.
#pragma once

#include "conformance/block.hpp"

namespace regard::conformance {

// Everything computed for one block. The results proper are not yet rounded.
template <class Real>
struct Steps {
  Matrix<Real> scores;   // scaled and through the function, before the cap
  Matrix<Real> weights;  // P
  Matrix<Real> kept;     // P after dropout
  Matrix<Real> out;
  std::vector<Real> lse, max_score, sink_weight;
  Matrix<Real> arguments, slopes;  // with a function: the scaled products, and its derivatives there

  std::vector<Real> delta;  // rowsum(dout * out) - dlse
  Matrix<Real> dx;          // the gradient of the softmax's input, and so of the bias
  Matrix<Real> ds;          // the gradient of dot(q, k)
  Matrix<Real> dq;
  std::vector<Real> sink_delta;  // the sink's gradient is -sink_weight times this

  // With tangents. The second pass then puts the tangents of dq and sink_delta in their place.
  Matrix<Real> ts;       // the tangent of the scaled scores
  Matrix<Real> centred;  // the tangent of the softmax's input, less tlse
  Matrix<Real> tkept, tout;
  std::vector<Real> tlse, tdelta;
  Matrix<Real> tdx, tds;
};

template <class Real>
class Unfused {
 public:
  Unfused(const Case& spec, const KeyHead& keys);

  // Computes a block, and adds its terms to dk and dv.
  Steps<Real> run(const Block& block);

  // The cap's derivative at a score.
  Real cap_slope(Real score) const;

  const Matrix<Real>& dk() const { return dk_; }
  const Matrix<Real>& dv() const { return dv_; }

 private:
  static constexpr bool is_baseline = std::is_same_v<Real, float>;

  Matrix<Real> dot_products(const Block& block) const;
  void apply_function(const Block& block, Steps<Real>& steps) const;
  Real softmax_inputs(const Block& block, int64_t row, DType type, Steps<Real>& steps) const;
  void softmax(const Block& block, int64_t row, Steps<Real>& steps) const;
  void softmax_backward(const Block& block, int64_t row, Steps<Real>& steps) const;
  void follow_tangents(const Block& block, Steps<Real>& steps) const;
  void second_pass(const Block& block, Steps<Real>& steps);

  const Case& spec_;
  Real scale_, cap_;
  Matrix<Real> k_, v_, k_transposed_, v_transposed_, tk_, tv_, dk_, dv_;
  std::vector<float> k_mean_;  // what rounding to 8 bits has taken out of k
};

}  // namespace regard::conformance
