// Describes a 16-bit tensor to TMA, which then fetches boxes of 64 columns from it.
#pragma once

#include <cuda.h>

#include "arch/cuda/sm90/layout.hpp"

namespace regard::sm90 {

// TMA fills with zeros only outside a tensor, but a sequence may end in the middle of one, and the rows after
// it may hold NaN. So the map describes a tensor that is just one box high, with two more axes whose
// coordinates move it to any address. To load n real rows and then zeros, a box starts n rows before that
// tensor's end. One map thus serves every sequence, and none is changed on the device.
struct TensorMap {
  // Each of those two axes takes this many bits of a distance in units of 16 bytes. Together they wrap round
  // the address space, so a distance may be negative. The base cannot be lowered instead: it must be mapped
  // memory.
  static constexpr int axis_bits = 30;

  CUtensorMap encoded;
  int64_t batch_stride, head_stride, row_stride;  // in units of 16 bytes
  int32_t box_rows;
  int32_t box_heads;
};

// The two extra axes overlap the others, which the driver's documentation does not promise to accept.
bool driver_takes_tensor_maps(int device_index);

// With `box_heads`, a box has that many heads of each row, one after another. Such a map is for
// `BasicBox<true>`, and needs a positive head stride if it has several heads.
TensorMap make_tensor_map(const View& view, int32_t columns, int32_t box_rows, int32_t box_heads = 0);

}  // namespace regard::sm90
