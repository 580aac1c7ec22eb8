// Backward's first kernel: a few lanes to each query.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/prepasses.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::gpu {

struct QueryTermsParams {
  static constexpr int rows_per_block = 64;
  View out, dout, dlse, stats, terms;
  int32_t heads = 0;
  int32_t rows = 0;
  int32_t columns = 0;
  bool chunked = false;  // both out and dout
};

template <class Arch>
REGARD_DEVICE RowStats load_stats(const View& stats, int64_t batch, int64_t head, int64_t row) {
  return {Arch::load(stats.at<float>(stats.offset(batch, head, row, 0))),
          Arch::load(stats.at<float>(stats.offset(batch, head, row, 1)))};
}

template <class Arch>
struct PrepareQueryTerms : SmallKernel {
  using Params = QueryTermsParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int32_t groups = ceil_div(params.rows, Params::rows_per_block);
    const int64_t batch = block / params.heads / groups;
    const int64_t head = block % params.heads;
    const int64_t first_row = block / params.heads % groups * Params::rows_per_block;
    for (int n = Arch::thread() / lanes_per_row; n < Params::rows_per_block; n += rows_at_once) {
      const int64_t row = lesser<int64_t>(first_row + n, params.rows - 1);
      const RowStats stats = load_stats<Arch>(params.stats, batch, head, row);
      float delta = with_type(params.out.dtype, [&]<class T>(T) {
        return partial_dot(params, params.out.at<T>(params.out.offset(batch, head, row)),
                           params.dout.at<T>(params.dout.offset(batch, head, row)));
      });
      delta = arch::reduce<Arch, lanes_per_row - 1>(delta, arch::Sum{});
      if (Arch::thread() % lanes_per_row != 0 || row != first_row + n) continue;
      if (params.dlse.given()) delta -= load_float<Arch>(params.dlse, params.dlse.offset(batch, head, row));
      Arch::store(
          reinterpret_cast<QueryTerms*>(params.terms.at<float>(params.terms.offset(batch, head, row))),
          stats.sum == 0 ? QueryTerms{} : QueryTerms{stats.max, Arch::log(stats.sum) * log2_e, delta});
    }
  }

 private:
  static constexpr int lanes_per_row = 8;
  static constexpr int rows_at_once = waves * Arch::wave_size / lanes_per_row;

  template <class T>
  REGARD_DEVICE static float partial_dot(const Params& params, const T* out, const T* dout) {
    constexpr int count = Elements<T>::count;
    float sum = 0;
    REGARD_NO_UNROLL
    for (int column = Arch::thread() % lanes_per_row * count; column < params.columns;
         column += lanes_per_row * count) {
      const auto load = [&](const T* row, int64_t stride) {
        return load_elements<Arch>(row + column * stride, stride, params.columns - column, params.chunked);
      };
      const Elements<T> a = load(out, params.out.column_stride);
      const Elements<T> b = load(dout, params.dout.column_stride);
      REGARD_UNROLL
      for (int n = 0; n < count; ++n) sum += to_float<Arch>(a.at[n]) * to_float<Arch>(b.at[n]);
    }
    return sum;
  }
};

}  // namespace regard::gpu
