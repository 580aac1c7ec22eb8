// A block's part of a tensor, and how results are written there.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/tile/fragments.hpp"
#include "backends/tile/params.hpp"

namespace regard::tile {

// The part of a tensor from one token and one column on, in one head of one sequence.
struct Region {
  const Tensor& tensor;
  int32_t batch;
  int32_t head;
  Span span;
  int32_t first_token;
  int32_t first_column = 0;
  const SegmentToken* tokens = nullptr;  // the sequence's, where some of these rows may have segment id 0

  // How many rows and columns remain from the region's corner. Either may be negative, or more than a tile
  // has.
  REGARD_DEVICE int32_t rows() const { return span.length - first_token; }
  REGARD_DEVICE int32_t columns() const { return tensor.columns - first_column; }

  // An element's address. The terms that are constant over a walk are summed first, so that the compiler
  // hoists them.
  template <class T>
  REGARD_DEVICE T* at(int row, int column, bool chunked) const {
    const View& view = tensor.view;
    const auto index = [](uint32_t n) { return n; };  // with no sign, a product takes half the instructions
    T* in_sequence = view.at<T>(view.offset(index(batch), 0, index(span.first_row) + row) +
                                (first_column + column) * (chunked ? 1 : view.column_stride));
    return in_sequence + view.offset(0, index(head), index(first_token));
  }

  // An element's address in k or v, whether or not they are paged. A row beyond the last gives the last.
  template <class T>
  REGARD_DEVICE T* in_page(const Paging& paging, int row, int column) const {
    const Slot slot = slot_of(paging, batch, span, first_token + lesser(row, rows() - 1));
    return tensor.view.at<T>(tensor.view.offset(slot.batch, head, slot.row, first_column + column));
  }
};

// Eight neighbouring lanes move one row of a panel, eight elements each.
inline constexpr int lane_elements = gpu::Elements<BFloat16>::count;
inline constexpr int row_lanes = arch::panel_columns / lane_elements;

// Writes what of a wave's tile lies inside the region, whose first token is the block's. 16-bit elements
// pass through `staging`, which holds such a tile for each wave, so that they leave in whole chunks.
template <class T, int Waves, Family family, class Arch, int Rows, int Columns>
REGARD_DEVICE void write_tile(Tile<Arch, Rows, Columns>& tile, const Region& to, arch::SharedAddress staging,
                              int first_row = Arch::wave() * Rows) {
  if constexpr (std::is_same_v<T, float>) {
    tile.for_each([&](float value, int r, int c) {
      const int row = first_row + tile.row(r);
      if (row < to.rows() && tile.column(c) < to.columns()) {
        Arch::store(to.at<float>(row, tile.column(c), false), value);
      }
    });
  } else {
    const Staged<T, Waves * Rows, Columns> staged{staging};
    stage(staged, tile);
    Arch::wave_barrier();
    const bool chunked = family == Family::plain || to.tensor.chunked;
    const int rows = lesser(Rows, to.rows() - first_row);
    const int columns = lesser(Columns, to.columns());
    REGARD_NO_UNROLL
    for (int column = Arch::lane() % row_lanes * lane_elements; column < columns;
         column += arch::panel_columns) {
      REGARD_NO_UNROLL
      for (int row = Arch::lane() / row_lanes; row < rows; row += Arch::wave_size / row_lanes) {
        const auto chunk =
            Arch::template load_shared<arch::Chunk>(staged.plane(0).at(Arch::wave() * Rows + row, column));
        gpu::store_elements<Arch>(to.at<T>(first_row + row, column, chunked), to.tensor.view.column_stride,
                                  columns - column, chunked, bits_as<gpu::Elements<T>>(chunk));
      }
    }
  }
}

}  // namespace regard::tile
