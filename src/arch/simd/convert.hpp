// Loads and stores of each element type as float32 vectors.
#pragma once

#include REGARD_ISA_HEADER

namespace regard::simd::REGARD_ISA {

template <class T>
using Narrow = std::conditional_t<std::is_same_v<T, float>, Floats, Halves>;

template <class T>
REGARD_INLINE Floats widen(Narrow<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bits_as<Floats>(zero_extend(x) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(x);
  } else {
    return x;
  }
}

// Rounds to nearest even.
template <class T>
REGARD_INLINE Narrow<T> narrow(Floats x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto word = bits_as<Bits>(x);
    const Bits rounded = (word + 0x7FFFU + (word >> 16 & 1U)) >> 16;
    return __builtin_convertvector((word & 0x7FFFFFFFU) > 0x7F800000U ? splat(0x7FFFU) : rounded, Halves);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return to_float16(x);
  } else {
    return x;
  }
}

template <class T>
REGARD_INLINE Floats load_floats(const T* from) {
  return widen<T>(load<Narrow<T>>(from));
}

// These two touch no more than `count` elements. The load gives zeros for the rest.
template <class T>
REGARD_INLINE Floats load_floats(const T* from, int count) {
  if (count >= lanes) return load_floats(from);
  const Bits part = load_bytes(from, count * sizeof(T));
  return widen<T>(load<Narrow<T>>(&part));
}

template <class T>
REGARD_INLINE void store_floats(T* to, Floats x, int count) {
  if (count >= lanes) {
    store(to, narrow<T>(x));
  } else {
    Bits part{};
    store(&part, narrow<T>(x));
    store_bytes(to, part, count * sizeof(T));
  }
}

// Widens a row of e4m3. `to` has room up to a whole vector.
REGARD_INLINE void widen_row(const Float8* from, int count, float* to) {
  using Bytes = uint8_t __attribute__((vector_size(lanes)));
  for (int n = 0; n < count; n += lanes) {
    const Bits part = count - n >= lanes ? Bits{} : load_bytes(from + n, count - n);
    const auto bytes = count - n >= lanes ? load<Bytes>(from + n) : load<Bytes>(&part);
    const Halves halves = Float8::to_float16(__builtin_convertvector(bytes, Halves) << 8, uint16_t{1});
    store(to + n, from_float16(halves) * Float8::float16_unit);
  }
}

// Calls `action` with a value of the floating-point type that `dtype` names.
template <class Action>
REGARD_INLINE void with_type(DType dtype, Action action) {
  if (dtype == DType::float32) {
    action(float{});
  } else if (dtype == DType::bfloat16) {
    action(BFloat16{});
  } else {
    action(Float16{});
  }
}

}  // namespace regard::simd::REGARD_ISA
