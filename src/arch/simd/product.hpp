// The matrix product, in register tiles: elements of a are broadcast, and rows of b are vectors.
#pragma once

#include "arch/simd/prefetcher.hpp"
#include REGARD_ISA_HEADER

namespace regard::simd::REGARD_ISA {

// Operands come in 32-bit words: one float, or two bfloat16 that are neighbours along the depth.
inline constexpr bool paired = isa == Isa::avx512_bf16;
inline constexpr int word_operands = paired ? 2 : 1;
using Operand = std::conditional_t<paired, BFloat16, float>;
using Word = std::conditional_t<paired, uint32_t, float>;
using Words = std::conditional_t<paired, Bits, Floats>;

REGARD_INLINE void store_operands(float* to, Floats x) { store(to, x); }

// The words that hold this many operands.
REGARD_INLINE constexpr int words_for(int operands) { return (operands + word_operands - 1) / word_operands; }

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t pitch = 0;

  REGARD_INLINE T* operator[](int64_t row) const { return data + row * pitch; }
  REGARD_INLINE Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, pitch}; }
};

// c = scale * a b; or, where it `accumulates`, c = row_factors * c + a b.
// Each sum runs from zero and in the order of depth, so an element's bits do not depend on the other sizes.
struct Product {
  Matrix<Word> a;
  bool a_transposed = false;
  Matrix<Word> b;
  Matrix<float> c;
  int rows = 0;
  int columns = 0;  // b and c have room up to a whole vector
  int depth = 0;    // in words; at least 1
  float scale = 1;
  bool accumulates = false;
  const float* row_factors = nullptr;  // null: all 1
};

namespace register_tile {

inline constexpr int max_rows = 6;
inline constexpr int max_vectors = registers / 8;
// A tile this narrow reads one cache line from each row of b and c, which hardware prefetchers do not follow.
inline constexpr bool one_line_wide = max_vectors * sizeof(Floats) <= 64;
// One line is prefetched for so many multiply-adds, which memory can match even if each is on another page.
inline constexpr int multiplies_per_line = 80;

template <int rows, int vectors>
REGARD_INLINE void write(const Product& product, int row, int column, const Floats (&sums)[rows][vectors]) {
  const Matrix<float> c = product.c.from(row, column);
  const auto each = [&](auto result) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v)
        store(c[r] + v * lanes, result(r, sums[r][v], load<Floats>(c[r] + v * lanes)));
    }
  };
  if (!product.accumulates) {
    each([scale = splat(product.scale)](int, Floats sum, Floats) { return sum * scale; });
  } else if (product.row_factors == nullptr) {
    each([](int, Floats sum, Floats old) { return old + sum; });
  } else {
    const float* factors = product.row_factors + row;
    each([=](int r, Floats sum, Floats old) { return multiply_add(old, splat(factors[r]), sum); });
  }
}

template <int rows, int vectors>
__attribute__((noinline)) void compute(const Product& product, int row, int column) {
  const int64_t row_step = product.a_transposed ? 1 : product.a.pitch;
  const int64_t depth_step = product.a_transposed ? product.a.pitch : 1;
  const Word* a = product.a.data + row * row_step;
  const Word* b = product.b.data + column;
  Floats sums[rows][vectors] = {};
  if constexpr (one_line_wide) {
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) __builtin_prefetch(product.c[row + r] + column);
  }
  const int depth = product.depth;
  if (depth < 1) __builtin_unreachable();
  // With AVX2 a step is only 12 multiply-adds, beside which the loop's own instructions count.
#pragma GCC unroll 4
  for (int n = 0; n < depth; ++n) {
    Words b_row[vectors];
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) b_row[v] = load<Words>(b + v * lanes);
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
      const Words a_element = splat(load<Word>(a + r * row_step));
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(a_element, b_row[v], sums[r][v]);
    }
    a += depth_step;
    b += product.b.pitch;
  }
  write(product, row, column, sums);
}

// How much of what is `left` to take. A thin last tile would wait on latency, so the last two share evenly.
REGARD_INLINE int next_size(int left, int most) {
  if (left <= most) return left;
  return left < 2 * most ? (left + 1) / 2 : most;
}

template <int... shape>
REGARD_INLINE void compute_all(const Product& product, Prefetcher& ahead,
                               std::integer_sequence<int, shape...> /*shapes*/) {
  using Function = void (*)(const Product&, int, int);
  static constexpr Function by_shape[] = {compute<shape % max_rows + 1, shape / max_rows + 1>...};
  for (int column = 0; column < product.columns;) {
    const int vectors = next_size(ceil_div(product.columns - column, lanes), max_vectors);
    for (int row = 0; row < product.rows;) {
      const int rows = next_size(product.rows - row, max_rows);
      ahead.advance<2>(rows * vectors * product.depth / multiplies_per_line);
      by_shape[(vectors - 1) * max_rows + rows - 1](product, row, column);
      row += rows;
    }
    column += vectors * lanes;
  }
}

}  // namespace register_tile

inline void multiply(const Product& product, Prefetcher& ahead) {
  using namespace register_tile;
  compute_all(product, ahead, std::make_integer_sequence<int, max_rows * max_vectors>{});
}

}  // namespace regard::simd::REGARD_ISA
