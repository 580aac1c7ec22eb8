// Reading and writing the caller's tensors from a kernel, whatever their type, strides and alignment.
#pragma once

#include <type_traits>

#include "arch/kernel.hpp"
#include "semantics/index_faults.hpp"

namespace regard::gpu {

// Whether rows of this many columns consist of aligned chunks.
inline bool is_chunked(const View& view, int32_t columns) {
  const int64_t unit = arch::Chunk::bytes / size_of(view.dtype);
  return view.column_stride == 1 && reinterpret_cast<uintptr_t>(view.data) % arch::Chunk::bytes == 0 &&
         (view.batch_stride | view.head_stride | view.row_stride | columns) % unit == 0;
}

// Calls `action` with a value of the element type.
template <class Action>
REGARD_DEVICE auto with_type(DType type, Action action) {
  if (type == DType::float32) return action(float{});
  return type == DType::bfloat16 ? action(BFloat16{}) : action(Float16{});
}

template <class Arch, class T>
REGARD_DEVICE float to_float(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return Arch::widen(value);
  }
}

template <class Arch, class T>
REGARD_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {static_cast<uint16_t>(Arch::template pack<T>(value, 0))};
  }
}

template <class Arch>
REGARD_DEVICE float load_float(const View& view, int64_t offset) {
  return with_type(view.dtype, [&]<class T>(T) { return to_float<Arch>(Arch::load(view.at<T>(offset))); });
}

template <class Arch>
REGARD_DEVICE void store_float(const View& view, int64_t offset, float value) {
  with_type(view.dtype, [&]<class T>(T) { Arch::store(view.at<T>(offset), from_float<Arch, T>(value)); });
}

template <class Arch>
REGARD_DEVICE void store_fault(IndexFault* to, IndexFault fault) {
  Arch::store(reinterpret_cast<uint64_t*>(to), bits_as<uint64_t>(fault));
}

// A chunk's worth of neighbouring elements of a row.
template <class T>
struct alignas(arch::Chunk) Elements {
  static constexpr int count = arch::Chunk::bytes / sizeof(T);
  T at[count];
};

// The first `present` of them, which may be any number, and zeros after those.
template <class Arch, class T>
REGARD_DEVICE Elements<T> load_elements(const T* first, int64_t stride, int present, bool chunked) {
  Elements<T> elements{};
  if (!chunked) {
    REGARD_UNROLL
    for (int n = 0; n < Elements<T>::count; ++n) {
      if (n < present) elements.at[n] = Arch::load(first + n * stride);
    }
  } else if (present > 0) {
    elements = bits_as<Elements<T>>(Arch::load(reinterpret_cast<const arch::Chunk*>(first)));
  }
  return elements;
}

template <class Arch, class T>
REGARD_DEVICE void store_elements(T* first, int64_t stride, int present, bool chunked, Elements<T> elements) {
  if (!chunked) {
    REGARD_UNROLL
    for (int n = 0; n < Elements<T>::count; ++n) {
      if (n < present) Arch::store(first + n * stride, elements.at[n]);
    }
  } else if (present > 0) {
    Arch::store(reinterpret_cast<arch::Chunk*>(first), bits_as<arch::Chunk>(elements));
  }
}

}  // namespace regard::gpu
