// wgmma on 8-bit operands. Each instruction is 32 deep, and both operands must be contiguous along that
// depth, so a 16-bit SharedTile with half the columns can hold them. Sums of e4m3 products keep only 13 bits
// after the leading one.
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"

namespace regard::sm90 {

inline constexpr int byte_slice_depth = 32;

// Helpers for scaling values to 8 bits. Unlike fminf and fmaxf, these three propagate a NaN.
REGARD_SM90 float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

REGARD_SM90 float larger_magnitude(float peak, float x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(x)));
  return peak;
}

REGARD_SM90 float within(float x, float magnitude) {
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(magnitude));
  return x;
}

REGARD_SM90 void pin_word(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }

// Rounded to nearest even, and saturating. The first goes in the lowest byte.
REGARD_SM90 uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t word = 0;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// A Fragment in e4m3, as the left operand of a product. A lane holds pairs of adjacent columns where the
// instruction expects fours. To avoid a shuffle, the right operand's depth is permuted by `column_at`.
template <int Columns>
struct ByteFragment {
  uint32_t word[Columns / 8];

  // The Fragment's column that the instruction finds at `place`, within each 16.
  REGARD_SM90 static constexpr int column_at(int place) {
    return place / 4 * 2 + place / 2 % 2 * 8 + place % 2;
  }

  // Packs 16 columns of the Fragment, which are half of one instruction's depth.
  REGARD_SM90 void pack(const Fragment<Columns>& from, int slice) {
    unrolled<2>([&](int half) {
      const int i = 8 * slice + 2 * half;
      word[2 * slice + half] = pack_e4m3(from[i], from[i + 1], from[i + 4], from[i + 5]);
      pin_word(word[2 * slice + half]);
    });
  }
};

// A Fragment's registers as integers, for the sums of an int8 product.
template <int Columns>
struct IntegerFragment {
  static constexpr int size = Columns / 2;
  uint32_t value[size];

  REGARD_SM90 uint32_t& operator[](int i) { return value[i]; }

  REGARD_SM90 void pin() {
    unrolled<size>([&](int i) { pin_word(value[i]); });
  }
};

// The magic number 1.5 * 2^23. Adding it to a float of magnitude under 2^22 leaves the nearest integer in the
// low bits. In reverse, adding such an integer to its bits gives the float integer_bias + that integer.
inline constexpr float integer_bias = 0x1.8p23F;

// An e5m2 operand whose product with itself is `integer_bias` in every element. Only 16 bytes of 8 rows are
// stored: the descriptor's strides are 0, so they repeat.
class BiasOperand {
 public:
  // Each row has six values of 1,024 and is read twice, and 12 * 1,024^2 is `integer_bias`.
  REGARD_SM90 void init() {
    for (uint4& row : rows_) row = {0x64646464, 0x6464, 0, 0};
  }

  REGARD_SM90 uint64_t descriptor() const { return (shared_address(rows_) & 0x3FFFFU) / 16; }

 private:
  uint4 rows_[8];
};

// d = a b + (accumulate ? d : 0), 64 by Columns.
template <int Columns>
struct ByteWgmma;

// clang-format off
#define REGARD_WORDS(a, b, c, e, f, g, h, i) \
  "+r"(d[a]), "+r"(d[b]), "+r"(d[c]), "+r"(d[e]), "+r"(d[f]), "+r"(d[g]), "+r"(d[h]), "+r"(d[i])
#define REGARD_WORDS_MORE(...) , REGARD_WORDS(__VA_ARGS__)

#define REGARD_BYTES(types, held, n, flag, rest, ...)                                    \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0;\n"                          \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32." types                       \
               " {%0,%1,%2,%3,%4,%5,%6,%7" REGARD_REST_##n(REGARD_NAMES) "}, " rest ";}" \
               : held(0, 1, 2, 3, 4, 5, 6, 7) REGARD_REST_##n(held##_MORE)               \
               : "r"(accumulate), __VA_ARGS__)

#define REGARD_BYTE_WGMMA(n, i0, i1, i2, i3, i4, i5)                                                        \
  template <>                                                                                               \
  struct ByteWgmma<n> {                                                                                     \
    REGARD_SM90 static void from_shared(Fragment<n>& d, uint64_t a, uint64_t b, int accumulate) {           \
      REGARD_BYTES("f32.e4m3.e4m3", REGARD_EIGHT, n, i0, "%" #i1 ", %" #i2 ", p, 1, 1", "l"(a), "l"(b));    \
    }                                                                                                       \
    REGARD_SM90 static void from_shared(IntegerFragment<n>& d, uint64_t a, uint64_t b, int accumulate) {    \
      REGARD_BYTES("s32.s8.s8", REGARD_WORDS, n, i0, "%" #i1 ", %" #i2 ", p", "l"(a), "l"(b));              \
    }                                                                                                       \
    REGARD_SM90 static void from_e5m2(IntegerFragment<n>& d, uint64_t a, uint64_t b, int accumulate) {      \
      REGARD_BYTES("f32.e5m2.e5m2", REGARD_WORDS, n, i0, "%" #i1 ", %" #i2 ", p, 1, 1", "l"(a), "l"(b));    \
    }                                                                                                       \
    REGARD_SM90 static void from_registers(Fragment<n>& d, const uint32_t* a, uint64_t b, int accumulate) { \
      REGARD_BYTES("f32.e4m3.e4m3", REGARD_EIGHT, n, i0,                                                    \
                   "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1",                           \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                     \
    }                                                                                                       \
  };

REGARD_BYTE_WGMMA(64, 32, 33, 34, 35, 36, 37)
REGARD_BYTE_WGMMA(128, 64, 65, 66, 67, 68, 69)
REGARD_BYTE_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

// Starts d = a b in e4m3, both operands in shared memory.
template <int Deep, int Columns, class A, class B>
REGARD_SM90 void start_e4m3_product(Fragment<Columns>& d, A a, B b) {
  fence_products();
  unrolled<Deep / byte_slice_depth>([&](int slice) {
    ByteWgmma<Columns>::from_shared(d, a.descriptor(slice), b.descriptor(slice), slice > 0);
  });
  commit_products();
}

// Starts d = a b in int8. The sums start from the bits of `integer_bias`, so they can be read as floats with
// no conversion. An extra wgmma writes those bits, which is faster than a move for each register.
template <int Deep, int Columns, class A, class B>
REGARD_SM90 void start_int8_product(IntegerFragment<Columns>& d, A a, B b, const BiasOperand& bias) {
  static_assert(Deep * 127 * 127 < 1 << 22);
  fence_products();
  ByteWgmma<Columns>::from_e5m2(d, bias.descriptor(), bias.descriptor(), 0);
  unrolled<Deep / byte_slice_depth>(
      [&](int slice) { ByteWgmma<Columns>::from_shared(d, a.descriptor(slice), b.descriptor(slice), 1); });
  commit_products();
}

// As `start_slice` in 16 bits.
template <int Deep, int Columns, class B>
REGARD_SM90 void start_slice(Fragment<Columns>& d, ByteFragment<Deep>& a, B b, int slice) {
  ByteWgmma<Columns>::from_registers(d, a.word + 4 * slice, b.descriptor(slice), 1);
}

}  // namespace regard::sm90
