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

// The value of a 16-bit element whose type is known only at run time.
template <class Arch>
REGARD_DEVICE float to_float(DType type, uint16_t bits) {
  return type == DType::float16 ? Arch::widen(Float16{bits}) : Arch::widen(BFloat16{bits});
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

// Widens eight e4m3 elements to `T`, which is Float16 or BFloat16. Both hold every e4m3 exactly.
template <class Arch, class T>
REGARD_DEVICE arch::Chunk widen_chunk(uint64_t bytes) {
  arch::Chunk chunk;
  REGARD_UNROLL
  for (int n = 0; n < 4; ++n) {
    const uint32_t pair = Arch::widen_pair(static_cast<uint32_t>(bytes >> n / 2 * 32), n % 2);
    const auto half = [&](int shift) { return Arch::widen(Float16{static_cast<uint16_t>(pair >> shift)}); };
    chunk.word[n] = std::is_same_v<T, Float16> ? pair : Arch::template pack<BFloat16>(half(0), half(16));
  }
  return chunk;
}

// Uses a single store, so that two lanes' faults cannot mix.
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

// Loads the first `present` elements, and gives zeros for the rest. `present` may be negative, or more than a
// chunk holds. With `chunked`, the elements must be one aligned chunk that is present whole or not at all.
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
