// The little linear algebra that the reference needs.
#pragma once

#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "semantics/problem.hpp"

namespace regard::reference {

template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns) : columns_(columns), elements_(rows * columns) {}

  std::span<T> operator[](int64_t row) { return {elements_.data() + row * columns_, columns_}; }
  std::span<const T> operator[](int64_t row) const { return {elements_.data() + row * columns_, columns_}; }

 private:
  size_t columns_;
  std::vector<T> elements_;
};

inline double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

inline void add_scaled(std::span<double> sum, double factor, std::span<const double> term) {
  for (size_t n = 0; n < sum.size(); ++n) sum[n] += factor * term[n];
}

// `first` is the offset of the row's first element. A view that is not given leaves the row as it is.
inline void load_row(const View& view, int64_t first, std::span<double> row, double descale = 1) {
  for (int64_t n = 0; view.given() && n < std::ssize(row); ++n) {
    const int64_t offset = first + n * view.column_stride;
    row[n] = descale * (view.dtype == DType::e4m3 ? view.at<Float8>(offset)->value() : view.load(offset));
  }
}

// 0 where the view is not given.
inline double load_element(const View& view, int64_t offset) { return view.given() ? view.load(offset) : 0; }

inline void store_row(const View& view, int64_t first, std::span<const double> row) {
  if (!view.given()) return;
  for (int64_t n = 0; n < std::ssize(row); ++n)
    view.store(first + n * view.column_stride, static_cast<float>(row[n]));
}

// The shape of a tensor that runs along one side. A packed one has a single batch entry.
inline Shape shape_along(const Problem& problem, const Side& side, int32_t heads, int32_t columns) {
  return {side.packed() ? 1 : problem.batch, heads, side.capacity, columns};
}

// Calls `visit(offset)` for the first element of each row, in the order batch, head, row.
template <class Visit>
void for_each_row(const View& view, Shape shape, Visit visit) {
  if (!view.given() || shape.heads == 0 || shape.rows == 0 || shape.columns == 0) return;
  for (int32_t batch = 0; batch < shape.batch; ++batch) {
    for (int32_t head = 0; head < shape.heads; ++head) {
      for (int32_t row = 0; row < shape.rows; ++row) visit(view.offset(batch, head, row));
    }
  }
}

inline void fill(const View& view, Shape shape, float value) {
  for_each_row(view, shape, [&](int64_t first) {
    for (int32_t n = 0; n < shape.columns; ++n) view.store(first + n * view.column_stride, value);
  });
}

}  // namespace regard::reference
