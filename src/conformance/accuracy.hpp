// The accuracy rule. docs/accuracy.md derives each term.
#pragma once

#include <cmath>

#include "conformance/precision.hpp"
#include "conformance/unfused.hpp"

namespace regard::conformance {

// What is known about the elements of one result.
struct Evidence {
  std::vector<double> exact;
  std::vector<float> baseline;  // before its last rounding
  std::vector<float> carried;   // error that a correct fused kernel inherits from its own intermediates
};

struct Bound {
  double absolute = 0;
  double relative = 0;  // only for lse and max_scores, where one huge row must not excuse the others

  double at(double exact) const { return absolute + relative * std::abs(exact); }
};

// The rule itself: how far a result of this type may be from the exact one.
Bound bound_of(Field result, DType type, const Evidence& evidence);

// The errors carried into one block's results.
struct Carried {
  std::vector<double> out, lse, max_score, tout, tlse;  // for each row
  Matrix<float> dq;
  // Sums over rows take `shared` errors at their worst, and `independent` ones by their root sum of squares.
  Matrix<float> dx_shared, dx_independent;
  std::vector<double> dsink_independent;
  Matrix<float> derivatives;  // the errors of the score function's derivatives
};

// Follows the roundings of a fused kernel through the exact values of one key-value head.
class RoundingAnalysis {
 public:
  RoundingAnalysis(const Case& spec, const KeyHead& keys, const Unfused<double>& exact);

  // Returns the errors carried into a block's results, and adds its terms to the errors of dk and dv.
  Carried run(const Block& block, const Steps<double>& steps);

  double dk(int64_t key, int64_t column) const;
  double dv(int64_t key) const;

 private:
  struct Size {
    double norm = 0, largest = 0;
  };
  static Size size_of(std::span<const float> row);

  void measure_eight_bit_inputs();
  Matrix<float> product_errors(const Block& block, const Steps<double>& steps) const;
  void find_score_errors(const Block& block, const Steps<double>& steps, Carried& carried);
  double eight_bit_error(const Steps<double>& steps, int64_t row, int64_t top, int64_t seen) const;
  double score_error(const Block& block, const Steps<double>& steps, int64_t row) const;
  double delta_error(const Block& block, const Steps<double>& steps, int64_t row) const;
  double term_error(double term, double relative) const;
  void analyse_backward(const Block& block, const Steps<double>& steps, const Matrix<float>& weight_errors,
                        Carried& carried);

  // For forward mode and the second pass; see accuracy_of_tangents.cpp.
  double tangent_error(const Block& block, const Steps<double>& steps, int64_t row) const;
  void analyse_tangents(const Block& block, const Steps<double>& steps, const Matrix<float>& weight_errors,
                        Carried& carried) const;
  double tdelta_error(const Block& block, const Steps<double>& steps, const Carried& carried,
                      int64_t row) const;
  void analyse_second(const Block& block, const Steps<double>& steps, const Matrix<float>& weight_errors,
                      Carried& carried);

  const Case& spec_;
  const KeyHead& keys_;
  const Unfused<double>& exact_;
  Precision precision_;
  std::vector<Size> k_sizes_, v_sizes_, tk_sizes_, tv_sizes_;
  Matrix<float> score_errors_;  // of the latest block
  // For 8-bit products.
  std::vector<float> k_steps_;
  std::vector<double> centred_k_norms_;
  double v_imbalance_ = 0;
  Matrix<float> dk_shared_;
  std::vector<double> dk_squares_, dv_squares_;
};

}  // namespace regard::conformance
