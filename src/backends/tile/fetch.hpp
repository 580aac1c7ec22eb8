// Tokens from the caller's tensors to shared memory.
#pragma once

#include "backends/tile/region.hpp"

namespace regard::tile {

// A block's lanes together cover this many rows of a panel.
template <class Arch, int Waves>
struct LaneGrid {
  static constexpr int rows = Waves * Arch::wave_size / row_lanes;

  REGARD_DEVICE static int row() { return Arch::thread() / row_lanes; }
  REGARD_DEVICE static int column() { return Arch::thread() % row_lanes * lane_elements; }

  // Calls visit(rows, columns) with each distance from the lane's first elements to others of its own.
  template <int Rows, int Columns, class Visit>
  REGARD_DEVICE static void cover(Visit visit) {
    static_assert(Rows % rows == 0);
    REGARD_UNROLL
    for (int down = 0; down < Rows; down += rows) {
      REGARD_UNROLL
      for (int across = 0; across < Columns; across += arch::panel_columns) visit(down, across);
    }
  }

  // A bit for each of the lane's rows that has segment id 0. Its data may be NaN, so it is fetched as zeros.
  template <int Rows>
  REGARD_DEVICE static uint32_t padding_in(const Region& region) {
    uint32_t padding = 0;
    if (region.tokens == nullptr) return padding;
    REGARD_UNROLL
    for (int n = 0; n < Rows / rows; ++n) {
      const SegmentToken& token =
          region.tokens[region.first_token + lesser(row() + n * rows, region.rows() - 1)];
      padding |= static_cast<uint32_t>(Arch::load(&token.segment) == SegmentToken::padding) << n;
    }
    return padding;
  }

  // How many columns the region has from there on.
  REGARD_DEVICE static int present(const Region& region, int down, int across, uint32_t padding = 0) {
    return down < region.rows() - row() && (padding >> down / rows & 1) == 0
               ? region.columns() - column() - across
               : 0;
  }
};

// In place of a `Fetch`, for k or v in e4m3. Any other type holds that exactly, and a float in its first
// plane.
template <class Arch, int Waves, class T, int Rows, int Columns>
REGARD_DEVICE void widen_e4m3(Staged<T, Rows, Columns> to, const Region& from, const Paging& paging) {
  using Lanes = LaneGrid<Arch, Waves>;
  constexpr int panels = ceil_div(Columns, arch::panel_columns);
  const int64_t stride = from.tensor.view.column_stride;
  const uint32_t padding = Lanes::template padding_in<Rows>(from);
  REGARD_NO_UNROLL
  for (int n = 0; n < Rows / Lanes::rows * panels; ++n) {
    const int down = n / panels * Lanes::rows;
    const int across = n % panels * arch::panel_columns;
    const int present = lesser(Lanes::present(from, down, across, padding), int{lane_elements});
    const auto* first = from.in_page<const uint8_t>(paging, Lanes::row() + down, Lanes::column() + across);
    uint64_t bytes =
        from.tensor.chunked && present > 0 ? Arch::load(reinterpret_cast<const uint64_t*>(first)) : 0;
    REGARD_NO_UNROLL
    for (int k = 0; !from.tensor.chunked && k < present; ++k)
      bytes |= uint64_t{Arch::load(first + k * stride)} << 8 * k;

    arch::Chunk chunk;
    REGARD_UNROLL
    for (int k = 0; k < lane_elements / 2; ++k) {
      const uint32_t pair = Arch::widen_pair(static_cast<uint32_t>(bytes >> k / 2 * 32), k % 2);
      const auto half = [&](int shift) { return Arch::widen(Float16{static_cast<uint16_t>(pair >> shift)}); };
      chunk.word[k] = std::is_same_v<T, Float16> ? pair : Arch::template pack<BFloat16>(half(0), half(16));
    }
    REGARD_UNROLL
    for (int plane = 0; plane < planes<T>; ++plane)
      Arch::store_shared(to.plane(plane).fragment(down, across).at(Lanes::row(), Lanes::column()),
                         plane == 0 ? chunk : arch::Chunk{});
  }
}

// A region on its way to shared memory, with zeros beyond its ends. It is there once `finish`, a wait for
// copies and a barrier have followed. `locate(down, chunked)` gives the lane's first element in a row.
template <class Arch, int Waves, class T, int Rows, int Columns>
class Fetch {
 public:
  template <class Locate>
  REGARD_DEVICE void start(Staged<T, Rows, Columns> to, const Region& from, bool chunked, Locate locate) {
    const auto place = [&](int down, int across) {
      return to.plane(0).fragment(down, across).at(Lanes::row(), Lanes::column());
    };
    if (chunked && from.tokens == nullptr) {
      Lanes::template cover<Rows, Columns>([&](int down, int across) {
        Arch::copy_async(place(down, across), locate(down, true) + across,
                         Lanes::present(from, down, across) > 0);
      });
      return;
    }
    constexpr int panels = ceil_div(Columns, arch::panel_columns);
    const int64_t stride = from.tensor.view.column_stride;
    const uint32_t padding = Lanes::template padding_in<Rows>(from);
    REGARD_NO_UNROLL
    for (int n = 0; n < Rows / Lanes::rows * panels; ++n) {
      const int down = n / panels * Lanes::rows;
      const int across = n % panels * arch::panel_columns;
      const int present = Lanes::present(from, down, across, padding);
      if (chunked) {
        Arch::copy_async(place(down, across), locate(down, true) + across, present > 0);
      } else {
        const auto elements =
            gpu::load_elements<Arch>(locate(down, false) + across * stride, stride, present, false);
        Arch::store_shared(place(down, across), bits_as<arch::Chunk>(elements));
      }
    }
  }

  REGARD_DEVICE void finish() {}

 private:
  using Lanes = LaneGrid<Arch, Waves>;
};

// Floats wait in registers, and are split into planes only at the end. So their loads overlap products too.
template <class Arch, int Waves, int Rows, int Columns>
class Fetch<Arch, Waves, float, Rows, Columns> {
 public:
  template <class Locate>
  REGARD_DEVICE void start(Staged<float, Rows, Columns> to, const Region& from, bool chunked, Locate locate) {
    to_ = to;
    started_ = true;
    if (chunked) {
      load(from, true, locate);
    } else {
      load(from, false, locate);
    }
  }

  REGARD_DEVICE void finish() {
    constexpr float largest_bfloat16 = 0x1.FEp127F;  // larger floats would round to infinity
    if (!started_) return;
    Lanes::template cover<Rows, Columns>([&](int down, int across) {
      REGARD_UNROLL
      for (int plane = 0; plane < planes<float>; ++plane) {
        arch::Chunk chunk;
        REGARD_UNROLL
        for (int n = 0; n < lane_elements; n += 2) {
          float* pair = &held(down, across + n).at[n % quad];
          chunk.word[n / 2] = peel<Arch>(pair[0], pair[1], plane == 0 ? largest_bfloat16 : infinity);
        }
        Arch::store_shared(to_.plane(plane).fragment(down, across).at(Lanes::row(), Lanes::column()), chunk);
      }
    });
  }

 private:
  using Lanes = LaneGrid<Arch, Waves>;
  static constexpr int quad = gpu::Elements<float>::count;

  REGARD_DEVICE gpu::Elements<float>& held(int down, int across) {
    return held_[down / Lanes::rows][across / arch::panel_columns][across % lane_elements / quad];
  }

  template <class Locate>
  REGARD_DEVICE void load(const Region& from, bool chunked, Locate locate) {
    const int64_t stride = chunked ? 1 : from.tensor.view.column_stride;
    const uint32_t padding = Lanes::template padding_in<Rows>(from);
    Lanes::template cover<Rows, Columns>([&](int down, int across) {
      REGARD_UNROLL
      for (int n = across; n < across + lane_elements; n += quad) {
        held(down, n) = gpu::load_elements<Arch>(locate(down, chunked) + n * stride, stride,
                                                 Lanes::present(from, down, n, padding), chunked);
      }
    });
  }

  Staged<float, Rows, Columns> to_{};
  bool started_ = false;
  gpu::Elements<float> held_[Rows / Lanes::rows][ceil_div(Columns, arch::panel_columns)]
                            [lane_elements / quad] = {};
};

}  // namespace regard::tile
