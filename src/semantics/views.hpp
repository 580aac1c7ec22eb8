// The tensors of a validated call, reached through the table.
#pragma once

#include "semantics/arguments.hpp"

namespace regard {

constexpr bool has_index_view(const Argument& tensor) {
  return (tensor.types == Types::indices || tensor.types == Types::int64) && tensor.axes.size() <= 2;
}

// `V` is IndexView where `has_index_view`, and otherwise View.
template <class V = View>
V& view_of(const Argument& tensor, Operands& operands) {
  return *reinterpret_cast<V*>(reinterpret_cast<std::byte*>(&operands) + tensor.view);
}

template <class V = View>
const V& view_of(const Argument& tensor, const Operands& operands) {
  return *reinterpret_cast<const V*>(reinterpret_cast<const std::byte*>(&operands) + tensor.view);
}

// The letters of the axes that become a View's rows and columns, or 0 where it has none.
struct RowAndColumn {
  char row = 0;
  char column = 0;

  constexpr explicit RowAndColumn(std::string_view axes) {
    for (const char axis : axes) {
      if (axis != 'b' && axis != 'h' && axis != 'g' && axis != 'c') (row == 0 ? row : column) = axis;
    }
  }
};

// The size that an axis of this role has in the call. For `i` and `j` it is the side's capacity.
int64_t size_of_axis(char axis, const Problem& problem);

// The part of a tensor's View that kernels may touch. A broadcast axis has size 1.
Shape extent_of(const Argument& tensor, const Operands& operands);

// The bytes from a view's lowest element to the end of its highest, counted from its `data`.
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;
};

ByteRange bytes_spanned(const View& view, const Shape& shape);
ByteRange bytes_spanned(const Argument& tensor, const Problem& problem, const IndexView& indices);

// In row-major order with rows `row_pitch` elements apart, and with stride 0 on axes of size 1.
View dense_view(void* data, DType dtype, const Shape& shape, int64_t row_pitch);

}  // namespace regard
