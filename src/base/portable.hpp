// What lets one definition serve the host and every GPU.
#pragma once

#include <cstdint>

// REGARD_INLINE marks host-and-device functions. They are always inlined, so that a copy compiled for one
// instruction set is never linked into another's code.
// REGARD_DEVICE marks functions that only kernels call. They are device code under a GPU's compiler, and host
// code under any other.
#if defined(__CUDACC__) || defined(__HIP__)
#define REGARD_INLINE __attribute__((host, device, always_inline)) inline
#define REGARD_DEVICE __attribute__((device, always_inline)) inline
#else
#define REGARD_INLINE __attribute__((always_inline)) inline
#define REGARD_DEVICE inline
#endif

namespace regard {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr float infinity = __builtin_huge_valf();
inline constexpr float log2_e = 1.4426950408889634F;
inline constexpr float ln_2 = 0.6931471805599453F;

template <class T>
REGARD_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
REGARD_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
REGARD_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// Needs count >= 0. It does not overflow, even at the type's largest value.
template <class T>
REGARD_INLINE constexpr T ceil_div(T count, T unit) {
  return count > 0 ? (count - 1) / unit + 1 : 0;
}

template <class T>
REGARD_INLINE constexpr T round_up(T count, T unit) {
  return ceil_div(count, unit) * unit;
}

template <class To, class From>
REGARD_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace regard
