// Loads the latent kernel's tiles of keys. It runs in the summing warps, each of which has 8 keys of a tile.
// By cp.async each warp copies its own keys. By TMA, only the warps whose first key starts a box issue a
// copy.
#pragma once

#include "arch/cuda/sm90/tma.cuh"
#include "backends/decode/latent/shared.cuh"
#include "backends/decode/loader.hpp"

namespace regard::decode::latent {

template <class T>
class KeyLoader {
 public:
  REGARD_SM90 KeyLoader(const MappedParams& mapped, const WorkItem& item, int32_t kv_head)
      : mapped_(mapped), problem_(mapped.params.problem), kv_head_(kv_head), cursor_(mapped.params, item) {}

  // Starts to copy the item's next keys, if there are any, as tile n.
  REGARD_SM90 void copy_next(uint32_t n) {
    if (cursor_.keys() == 0 ||
        (mapped_.is_mapped() && (Cursor::first_of_wave() & (mapped_.keys.box_rows - 1)) != 0))
      return;
    if (mapped_.is_mapped()) {
      copy_box(n);
    } else if (problem_.has_e4m3_cache()) {
      copy<uint8_t>(n);
    } else {
      copy<uint16_t>(n);
      shared().key_ring.full(n).arrive_after_copies();
    }
    cursor_.advance();
  }

  // Widens this warp's part of an e4m3 tile in place, and marks it full. Each lane copied its 16 bytes to
  // where the first half of their widened form belongs, so it needs to wait only for its own copies.
  REGARD_SM90 void widen(uint32_t n) const {
    using Halves = Elements<uint64_t>;
    const arch::SharedAddress first = place<uint8_t>(n, 0);
    Arch::commit_copies();
    Arch::wait_for_copies();
    Halves next = Arch::load_shared<Halves>(first);
    unrolled<Tile::panels>([&](int panel) {
      const Halves halves = next;
      if (panel < last_panel) next = Arch::load_shared<Halves>(first + (panel + 1) * Matrix::panel_bytes);
      unrolled<2>([&](int half) {
        Arch::store_shared((first ^ half * arch::Chunk::bytes) + panel * Matrix::panel_bytes,
                           gpu::widen_chunk<Arch, T>(halves.at[half]));
      });
    });
    sm90::fence_async_proxy();
    shared().key_ring.full(n).arrive();
  }

 private:
  using Cursor = KeyCursor<Arch, tile_keys, summing_warps>;
  using Matrix = Stage<tiling>::Matrix;
  static constexpr int keys_per_warp = Cursor::keys_per_wave;
  template <class Element>
  static constexpr int lanes_per_key = sm90::panel_columns / Elements<Element>::count;

  template <class Element>
  REGARD_SM90 static int column() {
    return sm90::lane() % lanes_per_key<Element> * Elements<Element>::count;
  }

  // The lane's address in the first panel of tile n, in the round of copies that starts at the warp's `key`.
  template <class Element>
  REGARD_SM90 static arch::SharedAddress place(uint32_t n, int key) {
    return Stage<tiling>(n % stages)
        .matrix.at(Cursor::first_of_wave() + key + sm90::lane() / lanes_per_key<Element>, column<Element>());
  }

  REGARD_SM90 int64_t offset() const {
    const Slot slot = cursor_.slot();
    return problem_.k.offset(slot.batch, kv_head_, slot.row);
  }

  REGARD_SM90 void copy_box(uint32_t n) const {
    const Slot slot = cursor_.slot();
    const sm90::Box box(mapped_.keys, sm90::uniform(slot.batch), kv_head_, sm90::uniform(slot.row),
                        clamped(cursor_.keys() - Cursor::first_of_wave(), 0, mapped_.keys.box_rows));
    shared().key_ring.acquire(n);
    if (sm90::elected()) {
      sm90::Mbarrier& landed = shared().key_ring.full(n);
      landed.arrive_expecting(mapped_.keys.box_rows * Tile::panels * sm90::panel_row_bytes);
      box.load(shared().tiles[n % stages], landed, Cursor::first_of_wave());
    }
    __syncwarp();
  }

  template <class Element>
  REGARD_SM90 void copy(uint32_t n) const {
    constexpr int keys_at_once = sm90::warp_size / lanes_per_key<Element>;
    const int64_t found = offset();
    shared().key_ring.acquire(n);
    unrolled<keys_per_warp / keys_at_once>([&](int round) {
      const int key = round * keys_at_once + sm90::lane() / lanes_per_key<Element>;
      const int first_column = column<Element>();
      const Element* from = problem_.k.at<Element>(arch::shuffle_wide<Arch>(found, key) + first_column);
      const arch::SharedAddress to = place<Element>(n, round * keys_at_once);
      const int present = Cursor::first_of_wave() + key < cursor_.keys() ? problem_.dim - first_column : 0;
      unrolled<Tile::panels>([&](int panel) {
        Arch::copy_async(to + panel * Matrix::panel_bytes, from + panel * sm90::panel_columns,
                         panel * sm90::panel_columns < present);
      });
    });
  }

  const MappedParams& mapped_;
  const Problem& problem_;
  int32_t kv_head_;
  Cursor cursor_;
};

}  // namespace regard::decode::latent
