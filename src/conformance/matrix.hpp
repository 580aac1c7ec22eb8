// Just enough linear algebra for unfused attention.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "base/portable.hpp"

namespace regard::conformance {

// Row-major, and padded to whole register tiles so that a product has no edges.
template <class Real>
class Matrix {
 public:
  static constexpr int64_t tile_rows = 4;
  static constexpr int64_t tile_columns = 64 / sizeof(Real);

  Matrix() = default;
  Matrix(int64_t rows, int64_t columns)
      : rows_(rows),
        columns_(columns),
        stride_(round_up(columns, tile_columns)),
        values_(round_up(rows, tile_rows) * stride_) {}

  template <class Other>
  explicit Matrix(const Matrix<Other>& other) : Matrix(other.rows(), other.columns()) {
    for (int64_t i = 0; i < rows_; ++i) std::copy(other[i].begin(), other[i].end(), (*this)[i].begin());
  }

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t stride() const { return stride_; }

  std::span<Real> operator[](int64_t row) {
    return {values_.data() + row * stride_, static_cast<size_t>(columns_)};
  }
  std::span<const Real> operator[](int64_t row) const {
    return {values_.data() + row * stride_, static_cast<size_t>(columns_)};
  }

  friend Matrix operator+(Matrix sum, const Matrix& term) {
    std::ranges::transform(sum.values_, term.values_, sum.values_.begin(), std::plus{});
    return sum;
  }

  Matrix transposed() const {
    Matrix result(columns_, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t j = 0; j < columns_; ++j) result[j][i] = (*this)[i][j];
    }
    return result;
  }

 private:
  int64_t rows_ = 0, columns_ = 0, stride_ = 0;
  std::vector<Real> values_;
};

// Each element is summed in order, in `Real`.
template <class Real>
Matrix<Real> product(const Matrix<Real>& a, const Matrix<Real>& b);

// sum += transpose(a) * b
template <class Real>
void add_transposed_product(const Matrix<Real>& a, const Matrix<Real>& b, Matrix<Real>& sum);

}  // namespace regard::conformance
