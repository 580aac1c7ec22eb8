// Strided views whose element type is known at run time. A broadcast or missing axis has stride 0.
#pragma once

#include "base/dtype.hpp"

namespace regard {

// Floats, booleans or indices, over the axes (batch, head, row, column).
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DType dtype = DType::absent;

  // A tensor that is given may still have no data: it may be empty, or its call may only be planned.
  REGARD_INLINE bool given() const { return dtype != DType::absent; }

  REGARD_INLINE int64_t offset(int64_t batch, int64_t head, int64_t row = 0, int64_t column = 0) const {
    return batch * batch_stride + head * head_stride + row * row_stride + column * column_stride;
  }

  template <class T>
  REGARD_INLINE T* at(int64_t offset) const {
    return static_cast<T*>(data) + offset;
  }

  REGARD_INLINE bool flag(int64_t offset) const { return *at<uint8_t>(offset) != 0; }

  REGARD_INLINE int64_t index(int64_t offset) const {
    return dtype == DType::int32 ? *at<int32_t>(offset) : *at<int64_t>(offset);
  }

  REGARD_INLINE float load(int64_t offset) const {
    if (dtype == DType::float32) return *at<float>(offset);
    return dtype == DType::bfloat16 ? at<BFloat16>(offset)->value() : at<Float16>(offset)->value();
  }

  REGARD_INLINE void store(int64_t offset, float value) const {
    if (dtype == DType::float32) {
      *at<float>(offset) = value;
    } else if (dtype == DType::bfloat16) {
      *at<BFloat16>(offset) = BFloat16::from(value);
    } else {
      *at<Float16>(offset) = Float16::from(value);
    }
  }
};

// int32 or int64, over one or two axes.
struct IndexView {
  const void* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;
  DType dtype = DType::absent;

  REGARD_INLINE bool given() const { return dtype != DType::absent; }

  REGARD_INLINE int64_t operator()(int64_t outer, int64_t inner = 0) const {
    const int64_t offset = outer * outer_stride + inner * inner_stride;
    return dtype == DType::int32 ? static_cast<const int32_t*>(data)[offset]
                                 : static_cast<const int64_t*>(data)[offset];
  }

  // Only for an index tensor that the call writes.
  REGARD_INLINE void store(int64_t outer, int64_t value) const {
    if (dtype == DType::int32) {
      static_cast<int32_t*>(const_cast<void*>(data))[outer * outer_stride] = static_cast<int32_t>(value);
    } else {
      static_cast<int64_t*>(const_cast<void*>(data))[outer * outer_stride] = value;
    }
  }
};

}  // namespace regard
