// A 16-bit matrix in shared memory, as layout.hpp places it.
#pragma once

#include "arch/cuda/sm90/fragment.cuh"
#include "arch/cuda/sm90/tensor_map.hpp"

namespace regard::sm90 {

template <int Rows, int Columns>
struct alignas(1024) SharedTile {
  static constexpr int rows = Rows;
  static constexpr int panels = ceil_div(Columns, panel_columns);
  static constexpr int bytes = panels * Rows * panel_row_bytes;
  uint8_t storage[bytes];

  REGARD_SM90 uint32_t panel(int index) const {
    return shared_address(storage) + index * Rows * panel_row_bytes;
  }

  template <Depth Along>
  REGARD_SM90 SharedOperand<Rows, Along> operand(int first_panel = 0) const {
    return {panel(first_panel)};
  }

  // The address of the nth 16 bytes of a row in the first panel.
  REGARD_SM90 uint32_t chunk_address(uint32_t row, uint32_t n) const {
    return panel(0) + row * panel_row_bytes + (n ^ row % 8) * 16;
  }

  // A whole warp zeroes one row. It can ignore the swizzle, which moves pieces only within their row.
  REGARD_SM90 void zero_row(int row) {
    constexpr int pieces = panel_row_bytes / sizeof(uint4);
    static_assert(panels * pieces <= warp_size);
    const int n = lane() % (panels * pieces);
    reinterpret_cast<uint4*>(storage)[(n / pieces * Rows + row) * pieces + n % pieces] = {};
  }

  // A warp reads the 16 by 16 block at (row, column), both multiples of 16, as four pairs of a fragment.
  REGARD_SM90 void read(int row, int column, uint32_t* pair) const {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pair[0]), "=r"(pair[1]), "=r"(pair[2]), "=r"(pair[3])
                 : "r"(lane_address(row, column))
                 : "memory");
  }

  REGARD_SM90 void read_transposed(int row, int column, uint32_t* pair) const {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pair[0]), "=r"(pair[2]), "=r"(pair[1]), "=r"(pair[3])
                 : "r"(lane_address(row, column))
                 : "memory");
  }

  REGARD_SM90 void write(int row, int column, const uint32_t* pair) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(lane_address(row, column)),
        "r"(pair[0]), "r"(pair[1]), "r"(pair[2]), "r"(pair[3])
        : "memory");
  }

  // Writes a warp's 16 rows whole, after multiplying each of a lane's rows by its scale.
  template <class Element, int Width>
  REGARD_SM90 void write(int row, const Fragment<Width>& from, const float (&scale)[2]) {
    unrolled<Width / 16>([&](int block) {
      uint32_t pair[4];
      unrolled<4>([&](int k) {
        const int i = 8 * block + 2 * k;
        pair[k] = pack_pair<Element>(from[i] * scale[half_of(i)], from[i + 1] * scale[half_of(i)]);
      });
      write(row, 16 * block, pair);
    });
  }

  // One lane's read of 16 bytes or fewer, from an aligned place.
  template <class Value>
  REGARD_SM90 Value at(uint32_t row, uint32_t column) const {
    return *reinterpret_cast<const Value*>(storage + swizzled_offset(Rows, row, column));
  }

 private:
  REGARD_SM90 uint32_t lane_address(uint32_t row, uint32_t column) const {
    const uint32_t me = lane();
    const uint32_t in_block = me % 16 * panel_row_bytes + (me / 16 ^ me % 8) * 16;
    return panel(column / panel_columns) + row * panel_row_bytes + (in_block ^ column % panel_columns * 2);
  }
};

}  // namespace regard::sm90
