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

  // Of the lane's chunk, that far from its first. One wave alone may cover fewer rows than a fragment skips.
  template <class Matrix>
  REGARD_DEVICE static arch::SharedAddress place(Matrix matrix, int down, int across) {
    const int within = rows % 8 == 0 ? 0 : down % 8;
    return matrix.fragment(down - within, across).at(row() + within, column());
  }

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

    const arch::Chunk chunk = gpu::widen_chunk<Arch, T>(bytes);
    REGARD_UNROLL
    for (int plane = 0; plane < planes<T>; ++plane)
      Arch::store_shared(Lanes::place(to.plane(plane), down, across), plane == 0 ? chunk : arch::Chunk{});
  }
}

// A region on its way to shared memory, with zeros beyond its ends. It is there once `finish`, a wait for
// copies and a barrier have followed. `locate(down, chunked)` gives the lane's first element in a row.
template <class Arch, int Waves, class T, int Rows, int Columns>
class Fetch {
 public:
  template <class Locate>
  REGARD_DEVICE void start(Staged<T, Rows, Columns> to, const Region& from, bool chunked, Locate locate) {
    const auto place = [&](int down, int across) { return Lanes::place(to.plane(0), down, across); };
    const uint32_t padding = Lanes::template padding_in<Rows>(from);
    if (chunked) {
      Lanes::template cover<Rows, Columns>([&](int down, int across) {
        Arch::copy_async(place(down, across), locate(down, true) + across,
                         Lanes::present(from, down, across, padding) > 0);
      });
      return;
    }
    constexpr int panels = ceil_div(Columns, arch::panel_columns);
    const int64_t stride = from.tensor.view.column_stride;
    REGARD_NO_UNROLL
    for (int n = 0; n < Rows / Lanes::rows * panels; ++n) {
      const int down = n / panels * Lanes::rows;
      const int across = n % panels * arch::panel_columns;
      const auto elements = gpu::load_elements<Arch>(locate(down, false) + across * stride, stride,
                                                     Lanes::present(from, down, across, padding), false);
      Arch::store_shared(place(down, across), bits_as<arch::Chunk>(elements));
    }
  }

  REGARD_DEVICE void finish() {}

 private:
  using Lanes = LaneGrid<Arch, Waves>;
};

struct LaneFloats {
  static constexpr int quad = gpu::Elements<float>::count;
  gpu::Elements<float> quads[lane_elements / quad];
};

template <class Arch>
REGARD_DEVICE LaneFloats load_floats(const float* first, int64_t stride, int present, bool chunked) {
  LaneFloats floats;
  REGARD_UNROLL
  for (int n = 0; n < lane_elements; n += LaneFloats::quad)
    floats.quads[n / LaneFloats::quad] =
        gpu::load_elements<Arch>(first + n * stride, stride, present - n, chunked);
  return floats;
}

template <class Arch, int Waves, int Rows, int Columns>
REGARD_DEVICE void store_planes(Staged<float, Rows, Columns> to, int down, int across, LaneFloats floats) {
  constexpr float largest_bfloat16 = 0x1.FEp127F;  // larger floats would round to infinity
  REGARD_UNROLL
  for (int plane = 0; plane < planes<float>; ++plane) {
    arch::Chunk chunk;
    REGARD_UNROLL
    for (int n = 0; n < lane_elements; n += 2) {
      float* pair = &floats.quads[n / LaneFloats::quad].at[n % LaneFloats::quad];
      chunk.word[n / 2] = peel<Arch>(pair[0], pair[1], plane == 0 ? largest_bfloat16 : infinity);
    }
    Arch::store_shared(LaneGrid<Arch, Waves>::place(to.plane(plane), down, across), chunk);
  }
}

// In place of a `Fetch` of one panel, for a kernel that has no registers to spare.
template <class Arch, int Waves, int Rows>
REGARD_DEVICE void fetch_floats_now(Staged<float, Rows, arch::panel_columns> to, const Region& from) {
  using Lanes = LaneGrid<Arch, Waves>;
  const uint32_t padding = Lanes::template padding_in<Rows>(from);
  REGARD_NO_UNROLL
  for (int down = 0; down < Rows; down += Lanes::rows) {
    store_planes<Arch, Waves>(
        to, down, 0,
        load_floats<Arch>(from.at<const float>(Lanes::row() + down, Lanes::column(), false),
                          from.tensor.view.column_stride, Lanes::present(from, down, 0, padding),
                          from.tensor.chunked));
  }
}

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
    if (!started_) return;
    Lanes::template cover<Rows, Columns>([&](int down, int across) {
      store_planes<Arch, Waves>(to_, down, across, held_[down / Lanes::rows][across / arch::panel_columns]);
    });
  }

 private:
  using Lanes = LaneGrid<Arch, Waves>;

  template <class Locate>
  REGARD_DEVICE void load(const Region& from, bool chunked, Locate locate) {
    const int64_t stride = chunked ? 1 : from.tensor.view.column_stride;
    const uint32_t padding = Lanes::template padding_in<Rows>(from);
    Lanes::template cover<Rows, Columns>([&](int down, int across) {
      held_[down / Lanes::rows][across / arch::panel_columns] =
          load_floats<Arch>(locate(down, chunked) + across * stride, stride,
                            Lanes::present(from, down, across, padding), chunked);
    });
  }

  Staged<float, Rows, Columns> to_{};
  bool started_ = false;
  LaneFloats held_[Rows / Lanes::rows][ceil_div(Columns, arch::panel_columns)] = {};
};

}  // namespace regard::tile
