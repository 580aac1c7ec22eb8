// Describes a 16-bit tensor to TMA, which then fetches boxes of 64 columns from it.
#pragma once

#include <cuda.h>

#include "arch/cuda/sm90/layout.hpp"

namespace regard::sm90 {

// TMA gives zeros for what lies outside a tensor, but a sequence may end in the middle of one. So TMA is
// shown a tensor of just one box's rows, which two more axes can move to any address. To get n rows and then
// zeros, a box starts n rows before that tensor's end.
struct TensorMap {
  // Each moving axis takes this many bits of a distance in units of 16 bytes. Together they wrap round
  // the address space, so a distance may be negative: the base itself must stay on memory that exists.
  static constexpr int axis_bits = 30;

  CUtensorMap encoded;
  int64_t batch_stride, head_stride, row_stride;  // in units of 16 bytes
  int32_t box_rows;
  int32_t box_heads;
};

// Those two axes overlap the others, which the driver's documents do not promise to accept.
bool driver_takes_tensor_maps(int device_index);

// With `box_heads`, a box has that many heads of each row, one after another. Such a map is for `HeadsBox`,
// and its head stride must be positive.
TensorMap make_tensor_map(const View& view, int32_t columns, int32_t box_rows, int32_t box_heads = 0);

}  // namespace regard::sm90
