// How a 16-bit matrix lies in shared memory, as TMA writes it and wgmma reads it. It is cut into *panels* of
// 64 columns, each with the 128-byte swizzle: the 16-byte pieces of row r are permuted by XOR with r % 8.
#pragma once

#include "base/view.hpp"

namespace regard::sm90 {

inline constexpr int element_bytes = 2;
inline constexpr int panel_columns = 64;
inline constexpr int panel_row_bytes = element_bytes * panel_columns;

// An element's offset in bytes, in a tile that has `rows` rows.
REGARD_INLINE constexpr uint32_t swizzled_offset(uint32_t rows, uint32_t row, uint32_t column) {
  return (column / panel_columns * rows + row) * panel_row_bytes +
         (column % panel_columns * element_bytes ^ row % 8 * 16);
}

// Which axis of a tile a product sums over.
enum class Depth : uint8_t { columns, rows };

// A tile as an operand of wgmma.
template <int Rows, Depth Along>
struct SharedOperand {
  static constexpr int transposed = Along == Depth::rows ? 1 : 0;
  uint32_t address;

  // The matrix descriptor for the `step`th 16 elements of the depth. It holds the swizzle mode and, in units
  // of 16 bytes, the address, the distance between panels, and the distance between groups of 8 rows.
  REGARD_INLINE uint64_t descriptor(int step) const {
    constexpr uint32_t panel = Rows * panel_row_bytes / 16;
    const uint32_t offset = Along == Depth::rows ? step * panel_row_bytes : step / 4 * panel + step % 4 * 2;
    const uint32_t low = (address & 0x3FFFFU) / 16 + (offset + (panel << 16));
    return uint64_t{1U << 30 | 8 * panel_row_bytes / 16} << 32 | low;
  }
};

// Tiles that lie one after another, as one operand that is summed over all their rows.
template <class Tile>
struct StackedOperand {
  static constexpr int transposed = 1;
  uint32_t address;

  REGARD_INLINE uint64_t descriptor(int step) const {
    constexpr int steps = Tile::rows / 16;
    return SharedOperand<Tile::rows, Depth::rows>{address}.descriptor(step % steps +
                                                                      step / steps * Tile::panels * steps);
  }
};

// An unswizzled operand with rows of 8 columns. wgmma reads them twice, as both halves of its depth of 16.
struct NarrowOperand {
  static constexpr int transposed = 0;
  uint32_t address;

  REGARD_INLINE uint64_t descriptor(int /*step*/) const {
    return uint64_t{8} << 32 | (address & 0x3FFFFU) / 16;
  }
};

// Whether TMA can address the view. Its rows must be contiguous and aligned to 16 bytes.
inline bool is_mappable(const View& view) {
  constexpr int64_t stride_limit = (int64_t{1} << 40) / element_bytes;
  return size_of(view.dtype) == element_bytes && view.column_stride == 1 &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
         (view.batch_stride | view.head_stride | view.row_stride) % 8 == 0 && view.row_stride >= 0 &&
         greater(view.row_stride, view.head_stride) < stride_limit;
}

// The same memory, with each float32 as two elements.
inline View as_16_bits(View view) {
  if (view.dtype != DType::float32) return view;
  view.dtype = DType::float16;
  view.batch_stride *= 2;
  view.head_stride *= 2;
  view.row_stride *= 2;
  return view;
}

}  // namespace regard::sm90
