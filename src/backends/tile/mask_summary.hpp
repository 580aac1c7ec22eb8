// Notes which squares of a mask show or hide anything, so that hidden tiles are skipped and whole ones never
// read it. A wave takes one square.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "backends/tile/params.hpp"

namespace regard::tile {

struct MaskSummaryParams {
  Tensor mask;
  int32_t rows = 0;
  Shape squares;
  uint8_t* summary = nullptr;
};

template <class Arch>
struct SummariseMask : gpu::SmallKernel {
  using Params = MaskSummaryParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    constexpr int side = MaskSummary::side;
    constexpr int count = gpu::Elements<uint8_t>::count;
    const int64_t square = block * waves + Arch::wave();
    if (square >= count_of(params.squares)) return;
    const Shape at = coordinates_in(params.squares, square);
    const View& mask = params.mask.view;
    const int32_t column = at.columns * side + Arch::lane() % (side / count) * count;
    const int present = params.mask.columns - column;
    const int rows = lesser(side, params.rows - at.rows * side);
    bool shown = false;
    bool hidden = false;
    for (int row = Arch::lane() / (side / count); row < rows; row += Arch::wave_size / (side / count)) {
      const auto flags = gpu::load_elements<Arch>(
          mask.at<uint8_t>(mask.offset(at.batch, at.heads, at.rows * side + row, column)), mask.column_stride,
          present, params.mask.chunked);
      REGARD_UNROLL
      for (int n = 0; n < count; ++n) {
        shown |= flags.at[n] != 0;
        hidden |= flags.at[n] == 0 && n < present;
      }
    }
    const int summary =
        (Arch::any(shown) ? MaskSummary::some_shown : 0) | (Arch::any(hidden) ? MaskSummary::some_hidden : 0);
    if (Arch::lane() == 0) Arch::store(params.summary + square, static_cast<uint8_t>(summary));
  }
};

}  // namespace regard::tile
