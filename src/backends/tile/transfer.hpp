// Tokens between the caller's tensors and a block.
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

  // These may be any number, more than a tile has or less than 0.
  REGARD_DEVICE int32_t rows() const { return span.length - first_token; }
  REGARD_DEVICE int32_t columns() const { return tensor.columns - first_column; }

  // What a walk does not change comes first, so that it is computed once.
  template <class T>
  REGARD_DEVICE T* at(int row, int column, bool chunked) const {
    const View& view = tensor.view;
    T* in_sequence = view.at<T>(view.offset(batch, head, int64_t{span.first_row} + row) +
                                (first_column + column) * (chunked ? 1 : view.column_stride));
    return in_sequence + first_token * view.row_stride;
  }

  template <class T>
  REGARD_DEVICE T* in_page(const Paging& paging, int row, int column) const {
    const Slot slot = slot_of(paging, batch, span, first_token + lesser(row, rows() - 1));
    return tensor.view.at<T>(tensor.view.offset(slot.batch, head, slot.row, first_column + column));
  }
};

// Eight neighbouring lanes move one row of a panel, eight elements each.
inline constexpr int lane_elements = gpu::Elements<BFloat16>::count;
inline constexpr int row_lanes = arch::panel_columns / lane_elements;

// Brings a region to shared memory, with zeros beyond its ends. It is there after `arrive`.
template <class Arch, class T, int Waves, Features features>
class Fetcher {
 public:
  template <int Rows, int Columns>
  REGARD_DEVICE static void fetch(Staged<T, Rows, Columns> to, const Region& from) {
    const bool chunked = features == Features::plain || from.tensor.chunked;
    fetch(to, from, chunked, [&](int rows, int columns, bool unit) {
      return from.at<const T>(first_row(), first_column() + columns, unit) +
             rows * from.tensor.view.row_stride;
    });
  }

  // For keys and values, of which there is at least one.
  template <int Rows, int Columns>
  REGARD_DEVICE static void fetch(Staged<T, Rows, Columns> to, const Region& from, const Paging& paging) {
    if (features == Features::plain || !paging.given()) return fetch(to, from);
    fetch(to, from, from.tensor.chunked, [&](int rows, int columns, bool /*unit*/) {
      return from.in_page<const T>(paging, first_row() + rows, first_column() + columns);
    });
  }

  REGARD_DEVICE static void arrive() {
    Arch::commit_copies();
    Arch::template wait_for_copies<0>();
    Arch::barrier();
  }

 private:
  static constexpr int rows_at_once = Waves * Arch::wave_size / row_lanes;

  REGARD_DEVICE static int first_row() { return Arch::thread() / row_lanes; }
  REGARD_DEVICE static int first_column() { return Arch::thread() % row_lanes * lane_elements; }

  template <int Rows, int Columns, class Locate>
  REGARD_DEVICE static void fetch(Staged<T, Rows, Columns> to, const Region& from, bool chunked,
                                  Locate locate) {
    static_assert(Rows % rows_at_once == 0);
    if (chunked) {
      REGARD_UNROLL
      for (int rows = 0; rows < Rows; rows += rows_at_once) {
        const T* source = locate(rows, 0, true);
        REGARD_UNROLL
        for (int columns = 0; columns < Columns; columns += arch::panel_columns) {
          move_elements(to, rows, columns, source + columns, from, true);
        }
      }
      return;
    }
    constexpr int panels = ceil_div(Columns, arch::panel_columns);
    REGARD_NO_UNROLL
    for (int n = 0; n < Rows / rows_at_once * panels; ++n) {
      const int rows = n / panels * rows_at_once;
      const int columns = n % panels * arch::panel_columns;
      move_elements(to, rows, columns, locate(rows, columns, false), from, false);
    }
  }

  // This lane's elements, `rows` and `columns` on from its first.
  template <int Rows, int Columns>
  REGARD_DEVICE static void move_elements(Staged<T, Rows, Columns> to, int rows, int columns, const T* source,
                                          const Region& from, bool chunked) {
    const auto place = [&](int plane) {
      return to.plane(plane).fragment(rows, columns).at(first_row(), first_column());
    };
    const int present = rows < from.rows() - first_row() ? from.columns() - first_column() - columns : 0;
    const int64_t stride = chunked ? 1 : from.tensor.view.column_stride;
    if constexpr (std::is_same_v<T, float>) {
      // Or the largest floats would round to infinity.
      constexpr float largest_bfloat16 = 0x1.FEp127F;
      constexpr int half = gpu::Elements<float>::count;
      gpu::Elements<float> halves[] = {
          gpu::load_elements<Arch>(source, stride, present, chunked),
          gpu::load_elements<Arch>(source + half * stride, stride, present - half, chunked)};
      REGARD_UNROLL
      for (int plane = 0; plane < planes<T>; ++plane) {
        arch::Chunk chunk;
        REGARD_UNROLL
        for (int n = 0; n < lane_elements; n += 2) {
          float* pair = &halves[n / half].at[n % half];
          chunk.word[n / 2] = peel<Arch>(pair[0], pair[1], plane == 0 ? largest_bfloat16 : infinity);
        }
        Arch::store_shared(place(plane), chunk);
      }
    } else if (chunked) {
      Arch::copy_async(place(0), source, present > 0);
    } else {
      Arch::store_shared(place(0),
                         bits_as<arch::Chunk>(gpu::load_elements<Arch>(source, stride, present, false)));
    }
  }
};

// Writes what of a wave's tile lies inside the region, whose first token is the block's. 16-bit elements
// pass through `staging`, which holds such a tile for each wave, so that they leave in whole chunks.
template <class T, int Waves, Features features, class Arch, int Rows, int Columns>
REGARD_DEVICE void write_tile(Tile<Arch, Rows, Columns>& tile, const Region& to,
                              arch::SharedAddress staging) {
  const int first_row = Arch::wave() * Rows;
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
    const bool chunked = features == Features::plain || to.tensor.chunked;
    const int rows = lesser(Rows, to.rows() - first_row);
    const int columns = lesser(Columns, to.columns());
    REGARD_NO_UNROLL
    for (int column = Arch::lane() % row_lanes * lane_elements; column < columns;
         column += arch::panel_columns) {
      REGARD_NO_UNROLL
      for (int row = Arch::lane() / row_lanes; row < rows; row += Arch::wave_size / row_lanes) {
        const auto chunk =
            Arch::template load_shared<arch::Chunk>(staged.plane(0).at(first_row + row, column));
        gpu::store_elements<Arch>(to.at<T>(first_row + row, column, chunked), to.tensor.view.column_stride,
                                  columns - column, chunked, bits_as<gpu::Elements<T>>(chunk));
      }
    }
  }
}

}  // namespace regard::tile
