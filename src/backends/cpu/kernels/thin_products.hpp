// Products of a few rows with k or v as they lie in memory. Packing would cost more than these do.
#pragma once

#include "backends/cpu/kernels/rows.hpp"

namespace regard::cpu::REGARD_ISA {

// Rows of k or v, each `shift` bytes after its address. Finite rows follow them, up to a multiple of four.
struct Strip {
  const void* const* addresses;
  int64_t shift;
  int keys;
  int columns;
  DType dtype;

  // One vector of a key's operands, with zeros after the first `count`.
  template <class T>
  REGARD_INLINE Words read(int key, int column, int count) const {
    const void* row = static_cast<const std::byte*>(addresses[key]) + shift;
    return load_operands(static_cast<const T*>(row) + column, count);
  }
};

// Both products prefetch as much as they read.
template <class T>
inline constexpr int lines_in_four_reads = ceil_div<int>(4 * vector_operands * sizeof(T), 64);

// Covers `rows` with calls of `step(count, first)`, whose counts are constants that fit the registers.
template <int count = registers / 8, class Step>
REGARD_INLINE void in_row_groups(int rows, Step step, int first = 0) {
  for (; first + count <= rows; first += count) step(std::integral_constant<int, count>{}, first);
  if constexpr (count > 1) in_row_groups<count / 2>(rows, step, first);
}

template <int rows, class T>
void dot_keys(Matrix<Word> q, const Strip k, float scale, Matrix<float> x, Prefetcher& ahead) {
  for (int first = 0; first < k.keys; first += 4) {
    Floats sums[rows][4] = {};
    in_column_groups<vector_operands>(k.columns, [&](int column, int count) __attribute__((always_inline)) {
      ahead.step<lines_in_four_reads<T>>();
      Words keys[4];
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) keys[n] = k.read<T>(first + n, column, count);
#pragma GCC unroll 4
      for (int row = 0; row < rows; ++row) {
        const auto query = load<Words>(q[row] + words_for(column));
#pragma GCC unroll 4
        for (int n = 0; n < 4; ++n) sums[row][n] = multiply_add(query, keys[n], sums[row][n]);
      }
    });
#pragma GCC unroll 4
    for (int row = 0; row < rows; ++row) {
      const Floats dots = sums_of_four(sums[row]) * scale;
      __builtin_memcpy(x[row] + first, &dots, 4 * sizeof(float));
    }
  }
}

// x[row][n] = scale * dot(q[row], k[n]). The rest of the last vector of x is not defined.
inline void dot_keys(Matrix<Word> q, int rows, const Strip& k, float scale, Matrix<float> x,
                     Prefetcher& ahead) {
  with_operand_type(k.dtype, [&]<class T>(T) {
    in_row_groups(
        rows, [&](auto count, int row) { dot_keys<count, T>(q.from(row), k, scale, x.from(row), ahead); });
  });
}

// Reads `count` columns of one row of the matrix that `pack_stacked` would make of v.
template <class T, int vectors>
REGARD_INLINE void read_stacked(const Strip& v, int word, int column, int count, Words (&to)[vectors]) {
#pragma GCC unroll 4
  for (int n = 0; n < vectors; n += word_operands) {
    const int left = greater(count - n * lanes, 0);
    const auto operands = v.read<T>(word * word_operands, column + n * lanes, left);
    if constexpr (paired) {
      const auto partners = v.read<T>(2 * word + 1, column + n * lanes, left);
      to[n] = interleave(operands, partners, 0);
      to[n + 1] = interleave(operands, partners, 1);
    } else {
      to[n] = operands;
    }
  }
}

template <int rows, class T>
void add_weighted_values(Matrix<Word> weights, const Strip v, Matrix<float> values, Prefetcher& ahead) {
  constexpr int vectors = 4;
  in_column_groups<vectors * lanes>(v.columns, [&](int column, int count) __attribute__((always_inline)) {
    Floats sums[rows][vectors] = {};
    for (int word = 0; word < words_for(v.keys); ++word) {
      ahead.step<lines_in_four_reads<T>>();
      Words value[vectors];
      read_stacked<T>(v, word, column, count, value);
#pragma GCC unroll 4
      for (int row = 0; row < rows; ++row) {
        const Words weight = splat(load<Word>(weights[row] + word));
#pragma GCC unroll 4
        for (int n = 0; n < vectors; ++n) sums[row][n] = multiply_add(weight, value[n], sums[row][n]);
      }
    }
#pragma GCC unroll 4
    for (int n = 0; n < vectors; ++n) {
      if (n * lanes >= count) break;
#pragma GCC unroll 4
      for (int row = 0; row < rows; ++row) {
        float* total = values[row] + column + n * lanes;
        store(total, load<Floats>(total) + sums[row][n]);
      }
    }
  });
}

// values[row] += the sum over n of weights[row][n] * v[n].
inline void add_weighted_values(Matrix<Word> weights, int rows, const Strip& v, Matrix<float> values,
                                Prefetcher& ahead) {
  with_operand_type(v.dtype, [&]<class T>(T) {
    in_row_groups(rows, [&](auto count, int row) {
      add_weighted_values<count, T>(weights.from(row), v, values.from(row), ahead);
    });
  });
}

}  // namespace regard::cpu::REGARD_ISA
