#include "arch/cuda/sm90/tensor_map.hpp"

#include "arch/cuda/runtime.hpp"
#include "base/error.hpp"

namespace regard::sm90 {
namespace {

constexpr int64_t element_bytes = 2;

// Taken through the runtime, so that the library loads where there is no driver.
auto find_encoder() {
  void* function = nullptr;
  cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
              "find the tensor map encoder");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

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
  static const auto encode = find_encoder();
  constexpr cuuint64_t axis = cuuint64_t{1} << TensorMap::axis_bits;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(box_rows), axis,
                              axis};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(view.row_stride * element_bytes), 16, 16 * axis};
  const cuuint32_t box[] = {panel_columns, static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  TensorMap map{{}, view.batch_stride / 8, view.head_stride / 8, view.row_stride / 8, box_rows};
  const CUresult result = encode(&map.encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, sizes, strides,
                                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fail(REGARD_DEVICE_ERROR, "CUDA failed to encode a tensor map: error ", result);
  return map;
}

}  // namespace regard::sm90
