#include "semantics/views.hpp"

namespace regard {

int64_t size_of_axis(char axis, const Problem& problem) {
  switch (axis) {
    case 'b':
      return problem.batch;
    case 'o':
      return int64_t{problem.batch} + 1;
    case 'h':
      return problem.heads;
    case 'g':
      return problem.kv_heads;
    case 'i':
      return problem.queries.capacity;
    case 'j':
      return problem.keys.capacity;
    case 'd':
      return problem.dim;
    case 'e':
      return problem.dim_v;
    case 'm':
    case 'n':
      return problem.most_drafts;
    case 'p':
      return problem.paging.pages_per_sequence;
    case 't':
      return problem.relative_places();
    case 'r':
      return problem.blocks.rows;
    case 'w':
      return problem.blocks.width;
    case 'c':
      return problem.blocks.mask_count;
    case 'y':
    case 'z':
      return sparse_block_tokens;
    case 'f':
      return problem.score_function.float_count;
    case 'l':
      return problem.score_function.integer_count;
    default:
      return axis == '2' ? 2 : 1;
  }
}

Shape extent_of(const Argument& tensor, const Operands& operands) {
  const Problem& problem = operands.problem;
  const Argument& primal = primal_of(tensor);
  const RowAndColumn axes(primal.axes);
  const auto size = [&](char axis) {
    return primal.axes.find(axis) == std::string_view::npos
               ? 1
               : static_cast<int32_t>(lesser<int64_t>(size_of_axis(axis, problem), INT32_MAX));
  };
  const Shape whole{size('b'), size('h') * size('g') * size('c'), size(axes.row), size(axes.column)};

  if (primal.form == Form::tokens || primal.form == Form::rows) {
    const Paging& paging = problem.paging;
    if (axes.row == 'j' && paging.given())
      return {paging.total_pages, whole.heads, paging.page_size, whole.columns};
    return {problem.queries.packed() ? 1 : whole.batch, whole.heads, whole.rows, whole.columns};
  }
  if (tensor.name == "dbias") return operands.gradients.bias_shape;  // which may be larger than any sequence
  const View& view = view_of(tensor, operands);
  const auto stored = [&](int64_t stride, int32_t full) {
    return stride != 0 ? full : tensor.name == "drelative_bias" ? 1 : lesser(full, 1);
  };
  return {stored(view.batch_stride, whole.batch), stored(view.head_stride, whole.heads),
          stored(view.row_stride, axes.row == 'i' ? problem.queries.max_length : whole.rows),
          stored(view.column_stride, axes.column == 'j' ? problem.keys.max_length : whole.columns)};
}

ByteRange bytes_spanned(const View& view, const Shape& shape) {
  if (!view.given() || count_of(shape) == 0) return {};
  ByteRange range{0, size_of(view.dtype)};
  for (const int64_t reach : {view.offset(shape.batch - 1, 0), view.offset(0, shape.heads - 1),
                              view.offset(0, 0, shape.rows - 1), view.offset(0, 0, 0, shape.columns - 1)}) {
    (reach < 0 ? range.begin : range.end) += reach * size_of(view.dtype);
  }
  return range;
}

ByteRange bytes_spanned(const Argument& tensor, const Problem& problem, const IndexView& indices) {
  const auto size = [&](size_t place) {
    const char axis = place < tensor.axes.size() ? tensor.axes[place] : '1';
    if (axis == 'i' || axis == 'j') return (axis == 'i' ? problem.queries : problem.keys).max_length;
    return static_cast<int32_t>(size_of_axis(axis, problem));
  };
  return bytes_spanned(
      {.row_stride = indices.outer_stride, .column_stride = indices.inner_stride, .dtype = indices.dtype},
      {.rows = size(0), .columns = size(1)});
}

View dense_view(void* data, DType dtype, const Shape& shape, int64_t row_pitch) {
  const auto stride = [](int32_t size, int64_t step) { return size > 1 ? step : 0; };
  const int64_t plane = shape.rows * row_pitch;
  return {data,
          stride(shape.batch, shape.heads * plane),
          stride(shape.heads, plane),
          stride(shape.rows, row_pitch),
          stride(shape.columns, 1),
          dtype};
}

}  // namespace regard
