#include "conformance/matrix.hpp"

namespace regard::conformance {
namespace {

// The left factor, which may be read by rows or by columns.
template <class Real>
struct Factor {
  const Real* values;
  int64_t row_step, depth_step;
};

template <class Real>
REGARD_INLINE void accumulate(Factor<Real> a, const Matrix<Real>& b, Matrix<Real>& sum) {
  using Vector [[gnu::vector_size(32), gnu::aligned(sizeof(Real)), gnu::may_alias]] = Real;
  constexpr int64_t rows = Matrix<Real>::tile_rows;
  for (int64_t j = 0; j < sum.columns(); j += Matrix<Real>::tile_columns) {
    for (int64_t i = 0; i < sum.rows(); i += rows) {
      Vector tile[rows][2] = {};
      for (int64_t depth = 0; depth < b.rows(); ++depth) {
        const auto* right = reinterpret_cast<const Vector*>(b[depth].data() + j);
        for (int64_t r = 0; r < rows; ++r) {
          const Real left = a.values[(i + r) * a.row_step + depth * a.depth_step];
          tile[r][0] += left * right[0];
          tile[r][1] += left * right[1];
        }
      }
      for (int64_t r = 0; r < rows; ++r) {
        auto* to = reinterpret_cast<Vector*>(sum[i + r].data() + j);
        to[0] += tile[r][0];
        to[1] += tile[r][1];
      }
    }
  }
}

#if defined(__x86_64__)
template <class Real>
[[gnu::target("avx2,fma")]] void accumulate_with_avx2(Factor<Real> a, const Matrix<Real>& b,
                                                      Matrix<Real>& sum) {
  accumulate(a, b, sum);
}
#endif

template <class Real>
void add_product(Factor<Real> a, const Matrix<Real>& b, Matrix<Real>& sum) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    accumulate_with_avx2(a, b, sum);
    return;
  }
#endif
  accumulate(a, b, sum);
}

}  // namespace

template <class Real>
Matrix<Real> product(const Matrix<Real>& a, const Matrix<Real>& b) {
  Matrix<Real> result(a.rows(), b.columns());
  add_product({a[0].data(), a.stride(), 1}, b, result);
  return result;
}

template <class Real>
void add_transposed_product(const Matrix<Real>& a, const Matrix<Real>& b, Matrix<Real>& sum) {
  add_product({a[0].data(), 1, a.stride()}, b, sum);
}

template Matrix<float> product(const Matrix<float>&, const Matrix<float>&);
template Matrix<double> product(const Matrix<double>&, const Matrix<double>&);
template void add_transposed_product(const Matrix<float>&, const Matrix<float>&, Matrix<float>&);
template void add_transposed_product(const Matrix<double>&, const Matrix<double>&, Matrix<double>&);

}  // namespace regard::conformance
