#include "arch/cuda/sm90/tensor_map.hpp"

#include "arch/cuda/context.hpp"
#include "arch/cuda/runtime.hpp"
#include "base/error.hpp"

namespace regard::sm90 {
namespace {

CUresult encode(CUtensorMap& map, const View& view, int32_t columns, int32_t box_rows,
                int32_t box_heads = 0) {
  static const auto encode_tiled = REGARD_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  constexpr int64_t axis = int64_t{1} << TensorMap::axis_bits;
  cuuint64_t sizes[5] = {static_cast<cuuint64_t>(columns)};
  cuuint64_t strides[4] = {};
  cuuint32_t box[5] = {panel_columns};
  cuuint32_t rank = 1;
  const auto add_axis = [&](int64_t size, int64_t stride_bytes, int32_t in_box) {
    sizes[rank] = size;
    strides[rank - 1] = stride_bytes;
    box[rank++] = in_box;
  };
  if (box_heads > 0) add_axis(box_heads, box_heads > 1 ? view.head_stride * element_bytes : 0, box_heads);
  add_axis(box_rows, view.row_stride * element_bytes, box_rows);
  add_axis(axis, 16, 1);
  add_axis(axis, 16 * axis, 1);
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  return encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, view.data, sizes, strides, box, steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace

bool driver_takes_tensor_maps(int device_index) {
  const cuda::DeviceScope scope(device_index, nullptr, cuda::DeviceScope::Primary::borrowed);
  CUtensorMap map{};
  // Any aligned address will do, since nothing is read. Both a real row stride and a broadcast's 0 must pass.
  const auto takes = [&](int64_t row_stride) {
    return encode(map, {.data = &map, .row_stride = row_stride}, panel_columns, panel_columns, 1) ==
           CUDA_SUCCESS;
  };
  return takes(1024) && takes(0);
}

TensorMap make_tensor_map(const View& view, int32_t columns, int32_t box_rows, int32_t box_heads) {
  TensorMap map{{}, view.batch_stride / 8, view.head_stride / 8, view.row_stride / 8, box_rows, box_heads};
  const CUresult result = encode(map.encoded, view, columns, box_rows, box_heads);
  if (result != CUDA_SUCCESS) fail(REGARD_DEVICE_ERROR, "CUDA failed to encode a tensor map: error ", result);
  return map;
}

}  // namespace regard::sm90
