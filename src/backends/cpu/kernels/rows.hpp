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
  // A register tile that is one line wide walks down a column. Rows of an odd number of lines spread that
  // column over all of the cache's sets.
  const int pitch =
      register_tile::one_line_wide ? (ceil_div(columns, line_floats) | 1) * line_floats : pitch_for(columns);
  return {scratch.take<T>(rows * pitch), pitch};
}

// Calls `visit(n, offset)` with the place of each key in head 0 of k or v.
template <class Visit>
REGARD_INLINE void for_each_key(const Paging& paging, const Entry& entry, const View& view, Interval keys,
                                Visit visit) {
  for (int n = 0; n < keys.size();) {
    const Slot slot = slot_of(paging, entry.batch, entry.sequence.keys, keys.begin + n);
    const int end = paging.given() ? n + lesser(keys.size() - n, paging.page_size - slot.row) : keys.size();
    for (int64_t offset = view.offset(slot.batch, 0, slot.row); n < end; ++n, offset += view.row_stride)
      visit(n, offset);
  }
}

// A list of rows, each with its elements side by side. Rows that are not so in the tensor are copied, and
// those in e4m3 are widened to float32.
class Rows {
 public:
  Rows(Scratch& scratch, const View& view, int most_columns)
      : view_(view), element_bytes_(size_of(view.dtype)), columns_(most_columns) {
    if (view.given() && (view.column_stride != 1 || widens())) {
      const int row_bytes =
          widens() ? pitch_for(most_columns) * size_of(dtype()) : most_columns * element_bytes_;
      copies_ = {scratch.take<std::byte>(max_block_keys * row_bytes), row_bytes};
    }
  }

  bool given() const { return view_.given(); }
  DType dtype() const { return widens() ? DType::float32 : view_.dtype; }
  int count() const { return count_; }
  int columns() const { return columns_; }

  // Rows of zeros follow the last, up to a whole vector.
  const void* const* addresses() const { return rows_; }

  template <class T>
  const T* row(int number) const {
    return static_cast<const T*>(rows_[number]);
  }

  // Whether every row listed lies in the tensor, so that those of other heads lie at a fixed distance.
  bool in_place() const { return in_place_; }

  void replace_by_zeros(int number) {
    rows_[number] = zeros;
    in_place_ = false;
  }

  // Lists a panel's rows of q, out or dout.
  void list_queries(const Entry& entry, const Panel& panel) {
    list_panel(panel, entry.query_offset(view_, 0, 0));
  }

  // Lists a tile's rows of the bias or the mask.
  void list_pairs(const Entry& entry, const Panel& panel, Interval keys) {
    columns_ = keys.size();
    list_panel(panel, view_.offset(entry.batch, 0, 0, keys.begin));
  }

  // Lists rows of k or v. Padding is listed as zeros, since a weight of 0 would not cancel a NaN in it.
  void list_keys(const Paging& paging, const Entry& entry, int32_t kv_head, Interval keys) {
    const std::byte* head = address(kv_head * view_.head_stride);
    const int64_t size = element_bytes_;
    for_each_key(paging, entry, view_, keys, [&](int n, int64_t offset) { rows_[n] = head + offset * size; });
    close(keys.size());
    if (entry.key_segments == nullptr) return;
    for (int n = 0; n < keys.size(); ++n) {
      if (entry.key_segments[keys.begin + n] == SegmentToken::padding) replace_by_zeros(n);
    }
  }

 private:
  alignas(64) static constexpr float zeros[largest_head_dim] = {};

  bool widens() const { return view_.dtype == DType::e4m3; }

  const std::byte* address(int64_t offset) const {
    return view_.at<const std::byte>(offset * element_bytes_);
  }

  void list_panel(const Panel& panel, int64_t origin) {
    const std::byte* first = address(origin);
    const int64_t head_bytes = view_.head_stride * element_bytes_;
    const int64_t row_bytes = view_.row_stride * element_bytes_;
    panel.for_each_row(
        [&](int row, int32_t head, int32_t i) { rows_[row] = first + head * head_bytes + i * row_bytes; });
    close(panel.rows());
  }

  REGARD_INLINE void close(int count) {
    count_ = count;
    for (int n = count; n % lanes != 0; ++n) rows_[n] = zeros;
    in_place_ = copies_.data == nullptr;
    if (!in_place_) gather();
  }

  __attribute__((noinline)) void gather() {
    const auto gather_as = [&]<class T>(T) {
      const int64_t step = view_.column_stride;
      const int columns = columns_;
      for (int number = 0; number < count_; ++number) {
        const T* source = row<T>(number);
        std::byte* copy = copies_[number];
        for (int n = 0; n < columns; ++n) store(copy + n * sizeof(T), load<T>(source + n * step));
        rows_[number] = copy;
      }
    };
    if (widens()) {
      widen();
    } else if (view_.dtype == DType::boolean) {
      gather_as(uint8_t{});
    } else {
      with_type(view_.dtype, gather_as);
    }
  }

  void widen() {
    const int64_t step = view_.column_stride;
    Float8 gathered[largest_head_dim];
    for (int number = 0; number < count_; ++number) {
      const auto* source = row<Float8>(number);
      for (int n = 0; step != 1 && n < columns_; ++n) gathered[n] = source[n * step];
      widen_row(step == 1 ? source : gathered, columns_, reinterpret_cast<float*>(copies_[number]));
      rows_[number] = copies_[number];
    }
  }

  View view_;
  int element_bytes_;
  int columns_;
  int count_ = 0;
  bool in_place_ = true;
  Matrix<std::byte> copies_;
  const void* rows_[max_block_keys];
};

// Covers `columns` with calls of `step(first, count)`. All but the last are compiled for a constant count.
template <int size, class Step>
REGARD_INLINE void in_column_groups(int columns, Step step) {
  int first = 0;
  for (; first + size <= columns; first += size) step(first, size);
  if (first < columns) step(first, columns - first);
}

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

// As `with_type`. The kernels that pair their operands are chosen only for bfloat16, and need no other type.
template <class Action>
REGARD_INLINE void with_operand_type(DType dtype, Action action) {
  if constexpr (paired) {
    action(BFloat16{});
  } else {
    with_type(dtype, action);
  }
}

template <class T>
REGARD_INLINE void copy_row(const T* from, int columns, Word* to) {
  in_column_groups<vector_operands>(columns, [&](int column, int count) __attribute__((always_inline)) {
    store(to + words_for(column), load_operands(from + column, count));
  });
}

// to[row][word]: the left operand of a product whose depth runs along the rows.
inline void pack_rows(const Rows& rows, Matrix<Word> to) {
  with_operand_type(rows.dtype(), [&]<class T>(T) {
    for (int row = 0; row < rows.count(); ++row) copy_row(rows.row<T>(row), rows.columns(), to[row]);
  });
}

// to[word][row]: the right operand of such a product. It writes whole squares of `lanes` by `lanes` words.
inline void pack_transposed(const Rows& rows, Matrix<Word> to) {
  with_operand_type(rows.dtype(), [&]<class T>(T) {
    const int columns = rows.columns();
    for (int first = 0; first < rows.count(); first += lanes) {
      const T* from[lanes];
      for (int n = 0; n < lanes; ++n) from[n] = rows.row<T>(first + n);
      in_column_groups<vector_operands>(columns, [&](int column, int count) __attribute__((always_inline)) {
        Words square[lanes];
#pragma GCC unroll 16
        for (int n = 0; n < lanes; ++n) square[n] = load_operands(from[n] + column, count);

        transpose(square);
        const Matrix<Word> square_at = to.from(words_for(column), first);
#pragma GCC unroll 16
        for (int n = 0; n < lanes; ++n) store(square_at[n], square[n]);
      });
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
    const int columns = rows.columns();
    for (int row = 0; row < rows.count(); row += word_operands) {
      if constexpr (paired) {
        pair_rows(rows.row<T>(row), rows.row<T>(row + 1), columns, to[row / 2]);
      } else {
        copy_row(rows.row<T>(row), columns, to[row]);
      }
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
    in_column_groups<lanes>(columns, [=](int column, int count) __attribute__((always_inline)) {
      store_floats(to + column, load<Floats>(sums + column) * factor, count);
    });
  });
}

}  // namespace regard::cpu::REGARD_ISA
