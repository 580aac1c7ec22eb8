// Describes a 16-bit tensor to the copy engine (TMA), which then fetches boxes of 64 columns from it.
#pragma once

#include <cuda.h>

#include "base/view.hpp"

namespace regard::sm90 {

inline constexpr int panel_columns = 64;

// Whether the copy engine can address the view. Its rows must be contiguous and aligned to 16 bytes.
bool is_mappable(const View& view);

// The same memory, with each float32 as two elements.
View as_16_bits(View view);

// The engine gives zeros for what lies outside a tensor, but a sequence may end in the middle of one.
// So the engine is shown a tensor of just one box's rows, which two more axes can move to any address.
// A box that starts part-way down that tensor runs out of it wherever the caller likes.
struct TensorMap {
  // Each moving axis takes this many bits of a distance in units of 16 bytes. Together they wrap round
  // the address space, so a distance may be negative: the base itself must stay on memory that exists.
  static constexpr int axis_bits = 30;

  CUtensorMap encoded;
  int64_t batch_stride, head_stride, row_stride;  // in units of 16 bytes
  int32_t box_rows;
};

TensorMap make_tensor_map(const View& view, int32_t columns, int32_t box_rows);

}  // namespace regard::sm90
