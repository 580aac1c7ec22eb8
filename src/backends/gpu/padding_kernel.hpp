// Writes the rows of results that belong to no sequence. A block tests as many rows as a wave has lanes.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/search.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "semantics/sequence.hpp"

namespace regard::gpu {

struct PaddedResult {
  View view;  // may be absent
  int32_t columns = 0;
  float value = 0;
  bool chunked = false;  // only with a value of 0
};

struct PaddingParams {
  static constexpr int most_results = 3;
  Side side;
  int32_t batch = 0;
  int32_t heads = 0;
  PaddedResult results[most_results];
};

template <class Arch>
struct WritePadding : SmallKernel {
  using Params = PaddingParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int32_t groups = ceil_div(params.side.capacity, Arch::wave_size);
    const auto entry = static_cast<int32_t>(block / groups);
    const auto first_row = static_cast<int32_t>(block % groups * Arch::wave_size);
    const int32_t row = first_row + Arch::lane();
    auto rows = Arch::ballot(row < params.side.capacity && is_padding(params, entry, row));
    for (; rows != 0; rows &= rows - 1) {
      REGARD_NO_UNROLL
      for (const PaddedResult& result : params.results) {
        if (result.view.given()) fill_row(result, params.heads, entry, first_row + Arch::lowest(rows));
      }
    }
  }

 private:
  REGARD_DEVICE static bool is_padding(const Params& params, int32_t entry, int32_t row) {
    if (params.batch == 0) return true;
    const auto starts_by_then = [&](int32_t batch) { return params.side.offsets(batch) <= row; };
    const int32_t sequence = params.side.packed() ? last_where(params.batch, starts_by_then) : entry;
    const Span span = span_of(params.side, sequence);
    return row < span.first_row || row - span.first_row >= span.length;
  }

  REGARD_DEVICE static void fill_row(const PaddedResult& result, int32_t heads, int32_t entry, int32_t row) {
    const View& view = result.view;
    const int width = result.chunked ? arch::Chunk::bytes / size_of(view.dtype) : 1;
    const int pieces = result.columns / width;
    for (int64_t n = Arch::thread(); n < int64_t{heads} * pieces; n += waves * Arch::wave_size) {
      const int64_t offset = view.offset(entry, n / pieces, row, n % pieces * width);
      if (result.chunked) {
        Arch::store(reinterpret_cast<arch::Chunk*>(view.at<char>(offset * size_of(view.dtype))), {});
      } else {
        store_float<Arch>(view, offset, result.value);
      }
    }
  }
};

}  // namespace regard::gpu
