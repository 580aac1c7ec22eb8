// Asynchronous copies between global and shared memory: TMA, bulk copies and cp.async.
#pragma once

#include "arch/cuda/sm90/barrier.cuh"
#include "arch/cuda/sm90/shared_tile.cuh"

namespace regard::sm90 {

// A TMA box: `count` rows of a tensor, from `row` on. The rest of the map's `box_rows` load as zeros, and are
// not stored. `WithHeads` takes the map's `box_heads` heads of each row, from `head` on. One lane issues the
// copy.
template <bool WithHeads>
class BasicBox {
 public:
  REGARD_SM90 BasicBox(const TensorMap& map, int32_t batch, int32_t head, int32_t row, int32_t count)
      : map_(&map.encoded), skipped_(map.box_rows - count) {
    constexpr uint32_t mask = (1U << TensorMap::axis_bits) - 1;
    const int64_t distance =
        batch * map.batch_stride + head * map.head_stride + (row - skipped_) * map.row_stride;
    near_ = static_cast<uint32_t>(distance) & mask;
    far_ = static_cast<uint32_t>(distance >> TensorMap::axis_bits) & mask;
  }

  template <class Tile>
  REGARD_SM90 void load(Tile& tile, Mbarrier& landed, int first_row = 0, int first_column = 0) const {
    unrolled<Tile::panels>([&](int panel) {
      load_panel(tile.panel(panel) + first_row * panel_row_bytes, first_column + panel * panel_columns,
                 landed);
    });
  }

  template <class Tile>
  REGARD_SM90 void store(const Tile& tile) const {
    unrolled<Tile::panels>([&](int panel) { store_panel(tile.panel(panel), panel * panel_columns); });
  }

 private:
  REGARD_SM90 void load_panel(uint32_t destination, int column, Mbarrier& landed) const {
    if constexpr (WithHeads) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, 0, %3, %4, %5}], [%6];" ::"r"(destination),
          "l"(map_), "r"(column), "r"(skipped_), "r"(near_), "r"(far_), "r"(landed.address())
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(destination),
          "l"(map_), "r"(column), "r"(skipped_), "r"(near_), "r"(far_), "r"(landed.address())
          : "memory");
    }
  }

  REGARD_SM90 void store_panel(uint32_t source, int column) const {
    if constexpr (WithHeads) {
      asm volatile(
          "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, 0, %3, %4, %5}], [%0];\n"
          "cp.async.bulk.commit_group;" ::"r"(source),
          "l"(map_), "r"(column), "r"(skipped_), "r"(near_), "r"(far_)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
          "cp.async.bulk.commit_group;" ::"r"(source),
          "l"(map_), "r"(column), "r"(skipped_), "r"(near_), "r"(far_)
          : "memory");
    }
  }

  const CUtensorMap* map_;
  int32_t skipped_;
  uint32_t near_ = 0, far_ = 0;
};

using Box = BasicBox<false>;

// Starts copying 16 bytes to shared memory, or zeros in their place. See `Mbarrier::arrive_after_copies`.
REGARD_SM90 void copy_chunk(uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

// The same for 4 bytes.
REGARD_SM90 void copy_word(uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 4 : 0)
               : "memory");
}

REGARD_SM90 void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

REGARD_SM90 void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Starts copying a whole value, whose size and addresses are multiples of 16 bytes. One lane issues it.
template <class Value>
REGARD_SM90 void start_bulk_load(Value& destination, const void* source, Mbarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(&destination)),
      "l"(source), "n"(sizeof(Value)), "r"(landed.address())
      : "memory");
}

// Starts adding floats in shared memory to floats in global memory, each atomically.
REGARD_SM90 void start_bulk_add(float* destination, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(destination),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

// Returns once this lane's stores and additions have read their source.
REGARD_SM90 void wait_for_bulk_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace regard::sm90
