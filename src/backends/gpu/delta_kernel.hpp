// Backward's first kernel, which computes each query's delta: rowsum(dout * out) - dlse. Padding rows get a
// value too, which nothing uses.
#pragma once

#include "backends/gpu/clear_kernel.hpp"
#include "backends/gpu/elements.hpp"
#include "semantics/problem.hpp"

namespace regard::gpu {

// All that backward needs of one query. A query with no weights, padding included, has these defaults.
struct alignas(16) QueryTerms {
  float max = 0;
  float log2_sum = infinity;
  float delta = 0;
  float tlse = 0;

  template <class Arch>
  REGARD_DEVICE float weight_of(float score) const {
    return Arch::exp2(__builtin_fmaf(score - max, log2_e, -log2_sum));
  }
};

struct DeltaParams {
  // A few lanes share a row, and have this many rows in flight.
  static constexpr int lanes_per_row = 4;
  static constexpr int rows_at_once = 2;
  REGARD_INLINE static constexpr int rows_per_wave(int wave_size) {
    return rows_at_once * wave_size / lanes_per_row;
  }

  View out, dout, dlse, tlse;
  View stats;  // where given, `result` takes QueryTerms, and otherwise the deltas alone
  View result;
  int32_t heads = 0;
  int32_t rows = 0;
  int32_t columns = 0;
  bool chunked = false;  // whether both out and dout have rows of aligned chunks
  int64_t tasks = 0;     // one for each wave
  ClearJob clearing;
};

template <class Arch>
REGARD_DEVICE RowStats load_stats(const View& stats, int64_t batch, int64_t head, int64_t row) {
  return {Arch::load(stats.at<float>(stats.offset(batch, head, row, 0))),
          Arch::load(stats.at<float>(stats.offset(batch, head, row, 1)))};
}

template <class Arch>
REGARD_DEVICE QueryTerms load_terms(const View& terms, int64_t batch, int64_t head, int64_t row) {
  return Arch::load(reinterpret_cast<const QueryTerms*>(terms.at<float>(terms.offset(batch, head, row))));
}

template <class Arch>
REGARD_DEVICE float tsink_of(const View& tsinks, int64_t head) {
  return tsinks.given() ? load_float<Arch>(tsinks, tsinks.offset(0, head)) : 0;
}

template <class Arch, class T>
struct ComputeDeltas : SmallKernel {
  using Params = DeltaParams;
  static constexpr int resident_blocks = 8;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    if (const int64_t task = block * waves + Arch::wave(); task < params.tasks) compute(params, task);
    Clear<Arch>::run(params.clearing, block);
  }

 private:
  static constexpr int lanes_per_row = Params::lanes_per_row;
  static constexpr int rows_at_once = Params::rows_at_once;
  static constexpr int count = Elements<T>::count;
  static constexpr int columns_at_once = lanes_per_row * count;

  // The rows that one lane works on. A row beyond the last is replaced by the last.
  struct Rows {
    int64_t batch, head;
    int32_t row[rows_at_once];
  };

  REGARD_DEVICE static void compute(const Params& params, int64_t task) {
    constexpr int rows_per_wave = Params::rows_per_wave(Arch::wave_size);
    // Heads go fastest, since they are neighbours in the usual layout.
    const Shape at = coordinates_in({1, 1, ceil_div(params.rows, rows_per_wave), params.heads}, task);
    Rows rows{at.batch, at.columns, {}};
    const int64_t first = int64_t{at.rows} * rows_per_wave + Arch::lane() / lanes_per_row;
    REGARD_UNROLL
    for (int n = 0; n < rows_at_once; ++n)
      rows.row[n] =
          static_cast<int32_t>(lesser<int64_t>(first + n * (rows_per_wave / rows_at_once), params.rows - 1));

    float sums[rows_at_once] = {};
    if (params.chunked) {
      add_products<true, 2>(params, rows, sums);
    } else {
      add_products<false, 1>(params, rows, sums);
    }
    REGARD_UNROLL
    for (int n = 0; n < rows_at_once; ++n) {
      const float sum = arch::reduce<Arch, lanes_per_row - 1>(sums[n], arch::Sum{});
      if (Arch::lane() % lanes_per_row == 0) write(params, rows, rows.row[n], sum);
    }
  }

  // Each round issues all its loads before it uses the first.
  template <bool Chunked, int Depth>
  REGARD_DEVICE static void add_products(const Params& params, const Rows& rows,
                                         float (&sums)[rows_at_once]) {
    REGARD_NO_UNROLL
    for (int first = Arch::lane() % lanes_per_row * count; first < params.columns;
         first += Depth * columns_at_once) {
      Elements<T> out[Depth * rows_at_once];
      Elements<T> dout[Depth * rows_at_once];
      REGARD_UNROLL
      for (int n = 0; n < Depth * rows_at_once; ++n) {
        const int column = first + n / rows_at_once * columns_at_once;
        const auto load = [&](const View& view) {
          const int64_t stride = Chunked ? 1 : view.column_stride;
          return load_elements<Arch>(
              view.at<T>(view.offset(rows.batch, rows.head, rows.row[n % rows_at_once]) + column * stride),
              stride, params.columns - column, Chunked);
        };
        out[n] = load(params.out);
        dout[n] = load(params.dout);
      }
      REGARD_UNROLL
      for (int n = 0; n < Depth * rows_at_once * count; ++n) {
        const int chunk = n / count;
        sums[chunk % rows_at_once] +=
            to_float<Arch>(out[chunk].at[n % count]) * to_float<Arch>(dout[chunk].at[n % count]);
      }
    }
  }

  REGARD_DEVICE static void write(const Params& params, const Rows& rows, int32_t row, float delta) {
    const auto at = [&](const View& view) { return view.at<float>(view.offset(rows.batch, rows.head, row)); };
    if (params.dlse.given()) delta -= Arch::load(at(params.dlse));
    if (!params.stats.given()) return Arch::store(at(params.result), delta);
    const RowStats stats = load_stats<Arch>(params.stats, rows.batch, rows.head, row);
    const float tlse = params.tlse.given() ? Arch::load(at(params.tlse)) : 0;
    Arch::store(
        reinterpret_cast<QueryTerms*>(at(params.result)),
        stats.sum == 0 ? QueryTerms{} : QueryTerms{stats.max, Arch::log(stats.sum) * log2_e, delta, tlse});
  }
};

}  // namespace regard::gpu
