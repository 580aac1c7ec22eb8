// The wgmma instruction for each width. Inline assembly must name every register, hence the macros.
#pragma once

#include "arch/cuda/sm90/fragment.cuh"

namespace regard::sm90 {

// d = a b + (accumulate ? d : 0), 64 by Columns and 16 deep. `a` is a descriptor or four registers.
template <int Columns>
struct Wgmma;

// clang-format off
// The accumulator's operands after its first eight.
#define REGARD_REST_32(F) F(8, 9, 10, 11, 12, 13, 14, 15)
#define REGARD_REST_48(F) REGARD_REST_32(F) F(16, 17, 18, 19, 20, 21, 22, 23)
#define REGARD_REST_64(F) REGARD_REST_48(F) F(24, 25, 26, 27, 28, 29, 30, 31)
#define REGARD_REST_80(F) REGARD_REST_64(F) F(32, 33, 34, 35, 36, 37, 38, 39)
#define REGARD_REST_96(F) REGARD_REST_80(F) F(40, 41, 42, 43, 44, 45, 46, 47)
#define REGARD_REST_112(F) REGARD_REST_96(F) F(48, 49, 50, 51, 52, 53, 54, 55)
#define REGARD_REST_128(F) REGARD_REST_112(F) F(56, 57, 58, 59, 60, 61, 62, 63)
#define REGARD_REST_144(F) REGARD_REST_128(F) F(64, 65, 66, 67, 68, 69, 70, 71)
#define REGARD_REST_160(F) REGARD_REST_144(F) F(72, 73, 74, 75, 76, 77, 78, 79)
#define REGARD_REST_176(F) REGARD_REST_160(F) F(80, 81, 82, 83, 84, 85, 86, 87)
#define REGARD_REST_192(F) REGARD_REST_176(F) F(88, 89, 90, 91, 92, 93, 94, 95)
#define REGARD_REST_208(F) REGARD_REST_192(F) F(96, 97, 98, 99, 100, 101, 102, 103)
#define REGARD_REST_224(F) REGARD_REST_208(F) F(104, 105, 106, 107, 108, 109, 110, 111)
#define REGARD_REST_240(F) REGARD_REST_224(F) F(112, 113, 114, 115, 116, 117, 118, 119)
#define REGARD_REST_256(F) REGARD_REST_240(F) F(120, 121, 122, 123, 124, 125, 126, 127)

#define REGARD_NAMES(a, b, c, e, f, g, h, i) ",%" #a ",%" #b ",%" #c ",%" #e ",%" #f ",%" #g ",%" #h ",%" #i
#define REGARD_EIGHT(a, b, c, e, f, g, h, i) \
  "+f"(d[a]), "+f"(d[b]), "+f"(d[c]), "+f"(d[e]), "+f"(d[f]), "+f"(d[g]), "+f"(d[h]), "+f"(d[i])
#define REGARD_EIGHT_MORE(...) , REGARD_EIGHT(__VA_ARGS__)

#define REGARD_TYPED(type, n, flag, rest, ...)                                          \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0;\n"                         \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type          \
               " {%0,%1,%2,%3,%4,%5,%6,%7" REGARD_REST_##n(REGARD_NAMES) "}, " rest ";}" \
               : REGARD_EIGHT(0, 1, 2, 3, 4, 5, 6, 7) REGARD_REST_##n(REGARD_EIGHT_MORE) \
               : "r"(accumulate), __VA_ARGS__)

#define REGARD_ISSUE(...)                            \
  if constexpr (std::is_same_v<Element, BFloat16>) { \
    REGARD_TYPED("bf16", __VA_ARGS__);               \
  } else {                                           \
    REGARD_TYPED("f16", __VA_ARGS__);                \
  }

// `n` is the width, and i0 to i6 are the numbers of the asm operands that follow the accumulator's.
#define REGARD_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                                       \
  template <>                                                                                             \
  struct Wgmma<n> {                                                                                       \
    template <class Element, int TransposeA, int TransposeB>                                              \
    REGARD_SM90 static void from_shared(Fragment<n>& d, uint64_t a, uint64_t b, int accumulate) {         \
      REGARD_ISSUE(n, i0, "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4,                                 \
                   "l"(a), "l"(b), "n"(TransposeA), "n"(TransposeB))                                      \
    }                                                                                                     \
    template <class Element, int TransposeB>                                                              \
    REGARD_SM90 static void from_registers(Fragment<n>& d, const uint32_t* a, uint64_t b, int accumulate) { \
      REGARD_ISSUE(n, i0, "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, %" #i6,           \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TransposeB))                   \
    }                                                                                                     \
  };

REGARD_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
REGARD_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
REGARD_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
REGARD_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
REGARD_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
REGARD_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
REGARD_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
REGARD_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
REGARD_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace regard::sm90
