// NVRTC has no standard library, and few of GCC's builtins. This file, included first, has what kernels use
// of both.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 4294967295U
#define INT64_MAX 9223372036854775807L
#define INT64_MIN (-INT64_MAX - 1)
#define FLT_MAX 0x1.FFFFFEp127F
#define FLT_MIN 0x1p-126F

#define __builtin_huge_valf() __builtin_bit_cast(float, 0x7F800000U)
#define __builtin_nanf(payload) __builtin_bit_cast(float, 0x7FC00000U)
#define __builtin_memcpy memcpy
#define __builtin_popcount __popc
#define __builtin_popcountll __popcll
#define __builtin_ceilf ceilf
#define __builtin_copysignf copysignf
#define __builtin_cosf cosf
#define __builtin_erff erff
#define __builtin_exp2f exp2f
#define __builtin_expf expf
#define __builtin_fabsf fabsf
#define __builtin_floorf floorf
#define __builtin_fmaf fmaf
#define __builtin_fmaxf fmaxf
#define __builtin_fminf fminf
#define __builtin_fmodf fmodf
#define __builtin_log2f log2f
#define __builtin_logf logf
#define __builtin_powf powf
#define __builtin_rintf rintf
#define __builtin_sinf sinf
#define __builtin_sqrtf sqrtf
#define __builtin_tanhf tanhf
#define __builtin_truncf truncf

namespace std {

using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::size_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t;

enum class byte : unsigned char {};

struct string_view {
  constexpr string_view(const char* text) : data(text) {}
  const char* data;
};

template <class A, class B>
inline constexpr bool is_same_v = false;
template <class A>
inline constexpr bool is_same_v<A, A> = true;

template <class T>
inline constexpr bool is_trivially_copyable_v = __is_trivially_copyable(T);

template <bool Condition, class Then, class Otherwise>
struct conditional {
  using type = Then;
};
template <class Then, class Otherwise>
struct conditional<false, Then, Otherwise> {
  using type = Otherwise;
};
template <bool Condition, class Then, class Otherwise>
using conditional_t = typename conditional<Condition, Then, Otherwise>::type;

}  // namespace std

// cuda.h's tensor map, with the alignment that the host's compiler gives it.
struct alignas(REGARD_TENSOR_MAP_ALIGNMENT) CUtensorMap {
  uint64_t opaque[16];
};
