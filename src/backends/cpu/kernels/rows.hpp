// Rows of the caller's tensors, and the three forms in which they are packed for the products.
#pragma once

#include "arch/simd/convert.hpp"
#include "arch/simd/product.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/scratch.hpp"

namespace regard::cpu::REGARD_ISA {

using namespace simd::REGARD_ISA;

template <class T>
REGARD_INLINE Matrix<T> take_matrix(Scratch& scratch, int64_t rows, int columns) {
  return {scratch.take<T>(rows * pitch_for(columns)), pitch_for(columns)};
}

// A list of rows, each with its elements side by side. Rows that are not so in the tensor are copied.
class Rows {
 public:
  Rows(Scratch& scratch, const View& view, int most_columns)
      : view_(view), element_bytes_(size_of(view.dtype)), columns_(most_columns) {
    if (view.given() && view.column_stride != 1) {
      copies_ = {scratch.take<std::byte>(max_block_keys * most_columns * element_bytes_),
                 most_columns * element_bytes_};
    }
  }

  DType dtype() const { return view_.dtype; }
  int count() const { return count_; }
  int columns() const { return columns_; }

  // Beyond the last row are rows of zeros.
  template <class T>
  const T* row(int number) const {
    return static_cast<const T*>(number < count_ ? rows_[number] : zeros);
  }

  void replace_by_zeros(int number) { rows_[number] = zeros; }

  // Of q, out or dout.
  void list_queries(const Entry& entry, const Panel& panel) {
    count_ = 0;
    panel.for_each_row([&](int, int32_t head, int32_t i) { add(entry.query_offset(view_, head, i)); });
  }

  // Of k or v.
  void list_keys(const Paging& paging, const Entry& entry, int32_t kv_head, Interval keys) {
    count_ = 0;
    while (count_ < keys.size()) {
      const Slot slot = slot_of(paging, entry.batch, entry.sequence.keys, keys.begin + count_);
      const int left = keys.size() - count_;
      const int run = paging.given() ? lesser(left, paging.page_size - slot.row) : left;
      const int64_t first = view_.offset(slot.batch, kv_head, slot.row);
      for (int n = 0; n < run; ++n) add(first + n * view_.row_stride);
    }
  }

  // Of the bias or the mask.
  void list_pairs(const Entry& entry, const Panel& panel, Interval keys) {
    count_ = 0;
    columns_ = keys.size();
    panel.for_each_row(
        [&](int, int32_t head, int32_t i) { add(view_.offset(entry.batch, head, i, keys.begin)); });
  }

 private:
  alignas(64) static constexpr float zeros[512] = {};

  REGARD_INLINE void add(int64_t offset) {
    const std::byte* source = view_.at<const std::byte>(offset * element_bytes_);
    rows_[count_] = copies_.data == nullptr ? source : gather(source, copies_[count_]);
    ++count_;
  }

  __attribute__((noinline)) const std::byte* gather(const std::byte* source, std::byte* copy) const {
    const auto gather_as = [&]<class T>(T) {
      const int64_t step = view_.column_stride * int64_t{sizeof(T)};
      for (int n = 0; n < columns_; ++n) store(copy + n * sizeof(T), load<T>(source + n * step));
    };
    if (view_.dtype == DType::boolean) {
      gather_as(uint8_t{});
    } else {
      with_type(view_.dtype, gather_as);
    }
    return copy;
  }

  View view_;
  int element_bytes_;
  int columns_;
  int count_ = 0;
  Matrix<std::byte> copies_;
  const void* rows_[max_block_keys];
};

inline constexpr int vector_operands = lanes * word_operands;

// One vector of operands; zeros after the first `count`.
template <class T>
REGARD_INLINE Words load_operands(const T* from, int count) {
  if constexpr (paired) {
    return bits_as<Words>(count >= vector_operands ? load<Bits>(from) : load_bytes(from, count * sizeof(T)));
  } else {
    return bits_as<Words>(load_floats(from, count));
  }
}

// Paired operands come only from bfloat16.
template <class Action>
REGARD_INLINE void with_operand_type(DType dtype, Action action) {
  if constexpr (paired) {
    action(BFloat16{});
  } else {
    with_type(dtype, action);
  }
}

// to[row][word]: the left operand of a product whose depth runs along the rows.
inline void pack_rows(const Rows& rows, Matrix<Word> to) {
  with_operand_type(rows.dtype(), [&]<class T>(T) {
    const int columns = rows.columns();
    for (int row = 0; row < rows.count(); ++row) {
      const T* from = rows.row<T>(row);
      for (int column = 0; column < columns; column += vector_operands) {
        store(to[row] + column / word_operands, load_operands(from + column, columns - column));
      }
    }
  });
}

// to[word][row]: the right operand of such a product. It writes whole squares of `lanes` by `lanes` words.
inline void pack_transposed(const Rows& rows, Matrix<Word> to) {
  with_operand_type(rows.dtype(), [&]<class T>(T) {
    const int columns = rows.columns();
    for (int first = 0; first < rows.count(); first += lanes) {
      const T* from[lanes];
      for (int n = 0; n < lanes; ++n) from[n] = rows.row<T>(first + n);
      for (int column = 0; column < columns; column += vector_operands) {
        Words square[lanes];
#pragma GCC unroll 16
        for (int n = 0; n < lanes; ++n) square[n] = load_operands(from[n] + column, columns - column);
        transpose(square);
#pragma GCC unroll 16
        for (int n = 0; n < lanes; ++n) store(to[column / word_operands + n] + first, square[n]);
      }
    }
  });
}

inline Matrix<Word> take_transposed(Scratch& scratch, int rows, int columns) {
  return take_matrix<Word>(scratch, round_up(words_for(columns), lanes), rows);
}

// Word n of `to` pairs element n of two rows. `second` may be null, for zeros.
template <class T>
REGARD_INLINE void pair_rows(const T* first, const std::type_identity_t<T>* second, int columns, Word* to) {
  for (int column = 0; column < columns; column += vector_operands) {
    const auto a = load_operands(first + column, columns - column);
    const auto b = second != nullptr ? load_operands(second + column, columns - column) : Words{};
    store(to + column, interleave(a, b, 0));
    if (column + lanes < columns) store(to + column + lanes, interleave(a, b, 1));
  }
}

// to[word][column]: an operand of a product whose depth runs across the rows.
inline void pack_stacked(const Rows& rows, Matrix<Word> to) {
  with_operand_type(rows.dtype(), [&]<class T>(T) {
    if constexpr (paired) {
      for (int row = 0; row < rows.count(); row += 2) {
        pair_rows(rows.row<T>(row), rows.row<T>(row + 1), rows.columns(), to[row / 2]);
      }
    } else {
      pack_rows(rows, to);
    }
  });
}

inline void write_row(const View& view, int64_t offset, const float* sums, int columns, float factor) {
  if (view.column_stride != 1) {
    for (int n = 0; n < columns; ++n) view.store(offset + n * view.column_stride, sums[n] * factor);
    return;
  }
  with_type(view.dtype, [&]<class T>(T) {
    T* to = view.at<T>(offset);
    for (int n = 0; n < columns; n += lanes)
      store_floats(to + n, load<Floats>(sums + n) * factor, columns - n);
  });
}

}  // namespace regard::cpu::REGARD_ISA
