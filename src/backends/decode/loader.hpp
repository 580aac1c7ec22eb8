// Copies an item's keys and values into shared memory, a tile at a time, from a plain or a paged cache.
#pragma once

#include "backends/decode/schedule.hpp"

namespace regard::decode {

// One stage of the ring in shared memory. A row holds a key, and then its value.
template <Tiling tiling>
struct Stage {
  static constexpr int keys = tiling.tile_keys();
  static constexpr uint32_t bytes = tiling.stage_bytes();
  using Matrix = arch::SharedMatrix<keys, tiling.k_width() + tiling.v_width()>;
  Matrix matrix;

  REGARD_DEVICE explicit Stage(int index) : matrix{static_cast<uint32_t>(tiling.shared_bytes(index))} {}

  // A matrix whose columns from `k_width` on are the values. If v is a view of k, it is moved back so that
  // those columns are the keys' own.
  REGARD_DEVICE Matrix values(const Params& params) const {
    const bool are_keys = tiling.wide() && params.v_is_in_k;
    return {matrix.start - (are_keys ? arch::shared_matrix_bytes(keys, tiling.k_width()) : 0)};
  }

  // Takes the first tile off `left`.
  REGARD_DEVICE static Interval take_tile(Interval& left) {
    const int32_t first = left.begin;
    left.begin += lesser(left.size(), int32_t{keys});
    return {first, left.begin};
  }
};

// Goes through an item's keys a tile at a time. Each wave copies its own run of a tile's keys, and each lane
// looks up the page and row of one key of that run.
template <class Arch, int TileKeys, int Waves>
class KeyCursor {
 public:
  static constexpr int keys_per_wave = TileKeys / Waves;

  REGARD_DEVICE KeyCursor(const Params& params, const WorkItem& item)
      : params_(params), batch_(item.batch), first_row_(item.sequence.keys.first_row), left_(item.keys) {
    find_key();
  }

  REGARD_DEVICE static int first_of_wave() { return Waves == 1 ? 0 : Arch::wave() * keys_per_wave; }

  // The number of keys in the current tile.
  REGARD_DEVICE int keys() const { return lesser(left_.size(), int32_t{TileKeys}); }

  REGARD_DEVICE Slot slot() const {
    const Paging& paging = params_.problem.paging;
    return {paging.given() ? clamped(slot_.batch, 0, paging.total_pages - 1) : slot_.batch, slot_.row};
  }

  REGARD_DEVICE void advance() {
    left_.begin += keys();
    find_key();
  }

 private:
  // `slot_of`, arranged so that the page table's load stays in flight. Any use of the page number would wait
  // for it, so `slot` clamps it later, and only the low word of an int64 is read.
  REGARD_DEVICE void find_key() {
    const Paging& paging = params_.problem.paging;
    const int in_tile = first_of_wave() + Arch::lane() % keys_per_wave;
    if (in_tile >= left_.size()) return;
    const int32_t key = left_.begin + in_tile;
    if (!paging.given()) {
      slot_ = {batch_, first_row_ + key};
      return;
    }
    const IndexView& table = paging.table;
    const int64_t entry = batch_ * table.outer_stride + key / params_.page_size * table.inner_stride;
    const int words = table.dtype == DType::int64 ? 2 : 1;
    slot_ = {static_cast<const int32_t*>(table.data)[entry * words], key % params_.page_size};
  }

  const Params& params_;
  int32_t batch_;
  int32_t first_row_;
  Interval left_;
  Slot slot_;
};

template <class Arch, Tiling tiling>
class Loader {
 public:
  REGARD_DEVICE Loader(const Params& params, const WorkItem& item, int32_t kv_head)
      : params_(params), problem_(params.problem), kv_head_(kv_head), cursor_(params, item) {}

  // Commits one group of copies, which is empty once no key is left. Rows past the last key become zeros.
  REGARD_DEVICE void copy_next(Stage<tiling> stage) {
    if (const int keys = cursor_.keys(); keys > 0) {
      const Slot slot = cursor_.slot();
      if (Arch::any(slot.row < Arch::lane() % keys_per_wave)) {
        copy_tile<false>(stage, slot, keys);
      } else {
        copy_tile<true>(stage, slot, keys);
      }
      cursor_.advance();
    }
    Arch::commit_copies();
  }

 private:
  using Element = std::conditional_t<tiling.e4m3, uint8_t, uint16_t>;
  using Cursor = KeyCursor<Arch, Stage<tiling>::keys, tiling.waves()>;
  static constexpr int chunk_width = arch::Chunk::bytes / sizeof(uint16_t);
  static constexpr int lanes_per_key = (tiling.wide() ? arch::panel_columns : tiling.k_width()) / chunk_width;
  static constexpr int keys_at_once = Arch::wave_size / lanes_per_key;
  static constexpr int keys_per_wave = Cursor::keys_per_wave;

  template <bool OnePage>
  REGARD_DEVICE void copy_tile(Stage<tiling> stage, Slot slot, int keys) const {
    copy_rows<OnePage, 0, tiling.k_width()>(stage, problem_.k, problem_.dim, slot, keys);
    if (tiling.wide() && params_.v_is_in_k) return;
    copy_rows<OnePage, tiling.k_width(), tiling.v_width()>(stage, problem_.v, problem_.dim_v, slot, keys);
  }

  // With `OnePage`, the wave's keys are consecutive rows, so only the first address needs a shuffle from the
  // lane that looked it up.
  template <bool OnePage, int FirstColumn, int Width>
  REGARD_DEVICE void copy_rows(Stage<tiling> to, const View& from, int32_t dim, Slot slot, int keys) const {
    constexpr int packing = tiling.packing();
    const int column = Arch::lane() % lanes_per_key * chunk_width;
    const int64_t offset = from.offset(slot.batch, kv_head_, slot.row);
    const Element* chunk = nullptr;
    REGARD_UNROLL
    for (int first = 0; first < keys_per_wave; first += keys_at_once) {
      const int in_wave = first + Arch::lane() / lanes_per_key;
      const int in_tile = Cursor::first_of_wave() + in_wave;
      chunk = OnePage && first > 0
                  ? chunk + keys_at_once * from.row_stride
                  : from.at<Element>(arch::shuffle_wide<Arch>(offset, in_wave) + column * packing);
      REGARD_UNROLL
      for (int across = 0; across < Width; across += lanes_per_key * chunk_width) {
        const int present = (across + column) * packing < dim ? keys : 0;
        Arch::copy_async(to.matrix.at(in_tile, FirstColumn + across + column), chunk + across * packing,
                         in_tile < present);
      }
    }
  }

  const Params& params_;
  const Problem& problem_;
  int32_t kv_head_;
  Cursor cursor_;
};

}  // namespace regard::decode
