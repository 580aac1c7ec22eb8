// Copies an item's keys and values into shared memory, a tile at a time, from a plain or a paged cache.
#pragma once

#include "backends/decode/schedule.hpp"

namespace regard::decode {

template <int Dim>
struct Stage {
  static constexpr int keys = Tiling{Dim}.tile_keys();
  static constexpr uint32_t bytes = Tiling{Dim}.stage_bytes();
  using Matrix = arch::SharedMatrix<keys, Dim>;
  Matrix k, v;

  REGARD_DEVICE explicit Stage(int index) : k{index * bytes}, v{index * bytes + Matrix::bytes} {}
};

// Takes the first tile off `keys`.
template <int Dim>
REGARD_DEVICE Interval take_tile(Interval& keys) {
  const int32_t first = keys.begin;
  keys.begin += lesser(keys.size(), int32_t{Stage<Dim>::keys});
  return {first, keys.begin};
}

// Each wave copies its own keys of a tile. A lane finds where one key lies, and tells the others.
template <class Arch, int Dim>
class Loader {
 public:
  REGARD_DEVICE Loader(const Params& params, const WorkItem& item, int32_t kv_head)
      : problem_(params.problem),
        page_size_(params.page_size),
        batch_(item.batch),
        first_row_(item.sequence.keys.first_row),
        kv_head_(kv_head),
        left_(item.keys) {
    find_key();
  }

  // Commits one group of copies, which is empty once no key is left. Rows past the last key become zeros.
  REGARD_DEVICE void copy_next(Stage<Dim> stage) {
    if (!left_.empty()) {
      const int keys = take_tile<Dim>(left_).size();
      Slot slot = slot_;
      if (problem_.paging.given()) slot.batch = clamped(slot.batch, 0, problem_.paging.total_pages - 1);
      if (Arch::any(slot.row < Arch::lane() % keys_per_wave)) {
        copy_tile<false>(stage, slot, keys);
      } else {
        copy_tile<true>(stage, slot, keys);
      }
      find_key();
    }
    Arch::commit_copies();
  }

 private:
  static constexpr int chunk_columns = arch::Chunk::bytes / sizeof(uint16_t);
  static constexpr int lanes_per_key = Dim / chunk_columns;
  static constexpr int keys_at_once = Arch::wave_size / lanes_per_key;
  static constexpr int keys_per_wave = Stage<Dim>::keys / block_waves;

  // This is `slot_of` a tile ahead. Any use of the page number would wait for its load, so it is clamped
  // only later, and of an int64 only the low word is read.
  REGARD_DEVICE void find_key() {
    const int in_tile = Arch::wave() * keys_per_wave + Arch::lane() % keys_per_wave;
    if (in_tile >= left_.size()) return;
    const int32_t key = left_.begin + in_tile;
    if (!problem_.paging.given()) {
      slot_ = {batch_, first_row_ + key};
      return;
    }
    const IndexView& table = problem_.paging.table;
    const int64_t entry = batch_ * table.outer_stride + key / page_size_ * table.inner_stride;
    const int words = table.dtype == DType::int64 ? 2 : 1;
    slot_ = {static_cast<const int32_t*>(table.data)[entry * words], key % page_size_};
  }

  template <bool OnePage>
  REGARD_DEVICE void copy_tile(Stage<Dim> stage, Slot slot, int keys) const {
    copy_rows<OnePage>(stage.k, problem_.k, problem_.dim, slot, keys);
    copy_rows<OnePage>(stage.v, problem_.v, problem_.dim_v, slot, keys);
  }

  // Where the wave's keys lie in one page, each address follows from the one before.
  template <bool OnePage>
  REGARD_DEVICE void copy_rows(typename Stage<Dim>::Matrix to, const View& from, int32_t columns, Slot slot,
                               int keys) const {
    const int column = Arch::lane() % lanes_per_key * chunk_columns;
    const int64_t offset = from.offset(slot.batch, kv_head_, slot.row);
    const int present = column < columns ? keys : 0;
    const uint16_t* chunk = nullptr;
    REGARD_UNROLL
    for (int first = 0; first < keys_per_wave; first += keys_at_once) {
      const int in_wave = first + Arch::lane() / lanes_per_key;
      const int in_tile = Arch::wave() * keys_per_wave + in_wave;
      chunk = OnePage && first > 0 ? chunk + keys_at_once * from.row_stride
                                   : from.at<uint16_t>(arch::shuffle_wide<Arch>(offset, in_wave) + column);
      Arch::copy_async(to.at(in_tile, column), chunk, in_tile < present);
    }
  }

  const Problem& problem_;
  const Divisor& page_size_;
  int32_t batch_;
  int32_t first_row_;
  int32_t kv_head_;
  Interval left_;  // the keys still to copy
  Slot slot_;      // of this lane's key in the next tile
};

}  // namespace regard::decode
