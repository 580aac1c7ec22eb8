#include "arch/cuda/sm90/tensor_map.hpp"

#include "arch/cuda/context.hpp"
#include "arch/cuda/runtime.hpp"
#include "base/error.hpp"

namespace regard::sm90 {
namespace {

constexpr int64_t element_bytes = 2;

CUresult encode(CUtensorMap& map, const View& view, int32_t columns, int32_t box_rows) {
  static const auto encode_tiled = REGARD_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  constexpr cuuint64_t axis = cuuint64_t{1} << TensorMap::axis_bits;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(box_rows), axis,
                              axis};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(view.row_stride * element_bytes), 16, 16 * axis};
  const cuuint32_t box[] = {panel_columns, static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  return encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, sizes, strides, box, steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace

bool driver_takes_tensor_maps(int device_index) {
  const cuda::DeviceScope scope(device_index, nullptr, cuda::DeviceScope::Primary::borrowed);
  CUtensorMap map{};
  // Any aligned address will do, since nothing is read. Rows may be apart or, in a broadcast, all in one
  // place.
  const auto takes = [&](int64_t row_stride) {
    return encode(map, {.data = &map, .row_stride = row_stride}, panel_columns, panel_columns) ==
           CUDA_SUCCESS;
  };
  return takes(1024) && takes(0);
}

bool is_mappable(const View& view) {
  constexpr int64_t stride_limit = (int64_t{1} << 40) / element_bytes;
  return size_of(view.dtype) == element_bytes && view.column_stride == 1 &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
         (view.batch_stride | view.head_stride | view.row_stride) % 8 == 0 && view.row_stride >= 0 &&
         view.row_stride < stride_limit;
}

View as_16_bits(View view) {
  if (view.dtype != DType::float32) return view;
  view.dtype = DType::float16;
  for (int64_t* stride : {&view.batch_stride, &view.head_stride, &view.row_stride}) *stride *= 2;
  return view;
}

TensorMap make_tensor_map(const View& view, int32_t columns, int32_t box_rows) {
  TensorMap map{{}, view.batch_stride / 8, view.head_stride / 8, view.row_stride / 8, box_rows};
  const CUresult result = encode(map.encoded, view, columns, box_rows);
  if (result != CUDA_SUCCESS) fail(REGARD_DEVICE_ERROR, "CUDA failed to encode a tensor map: error ", result);
  return map;
}

}  // namespace regard::sm90
