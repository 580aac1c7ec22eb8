// Tensors in host memory, each in a buffer of its own between guard bytes.
#pragma once

#include <span>

#include "conformance/case.hpp"

namespace regard::conformance {

// Every tensor has these axes. The C ABI sees some of them, in the order of the layout.
enum Axis : uint8_t { batch_axis, head_axis, row_axis, column_axis };
using Extents = std::array<int64_t, 4>;

struct RowIndex {
  int64_t batch = 0, head = 0, row = 0;
};

inline constexpr size_t guard_bytes = 512;
inline constexpr std::byte poison{0xFF};  // repeated, it is NaN in every floating type

// A tensor's type and shape, and where its elements lie in its buffer.
struct Geometry {
  DType dtype = DType::absent;
  std::vector<Axis> axes;
  Extents shape{}, strides{};
  int64_t origin = 0;  // of element 0 in the buffer, in bytes
  size_t bytes = 0;

  Geometry() = default;
  // `skew` is how many elements an unaligned tensor starts into its buffer.
  Geometry(DType type, std::vector<Axis> order, Extents extents, Storage storage = Storage::dense,
           int skew = 1);

  bool given() const { return dtype != DType::absent; }
  int64_t columns() const { return shape[column_axis]; }
  int64_t rows() const { return shape[batch_axis] * shape[head_axis] * shape[row_axis]; }
  int64_t elements() const { return rows() * columns(); }

  // Rows are numbered in row-major order. An axis of size 1 broadcasts.
  int64_t number_of(RowIndex at) const;
  RowIndex row_numbered(int64_t number) const;

  // In bytes.
  int64_t offset(RowIndex at) const;
  int64_t column_step() const { return columns() == 1 ? 0 : strides[column_axis] * size_of(dtype); }

  // A null buffer describes the tensor without data.
  regard_tensor describe(std::byte* buffer) const;

  template <class Visit>
  void for_each_row(Visit visit) const {
    for (int64_t b = 0; b < shape[batch_axis]; ++b) {
      for (int64_t h = 0; h < shape[head_axis]; ++h) {
        for (int64_t i = 0; i < shape[row_axis]; ++i) visit(RowIndex{b, h, i});
      }
    }
  }
};

struct Tensor : Geometry {
  std::vector<std::byte> buffer;

  Tensor() = default;
  Tensor(const Geometry& geometry, std::byte filler) : Geometry(geometry), buffer(bytes, filler) {}

  // These read or write the first `values.size()` elements of a row of floats or booleans.
  void read(RowIndex at, std::span<float> values) const;
  void write(RowIndex at, std::span<const float> values);
  float first_of(RowIndex at) const;

  // Writes every element of an index tensor, in row-major order.
  void write_indices(std::span<const int64_t> values);

  // How many bytes that belong to no element are not poison. Elements must not overlap.
  int64_t count_strays() const;
};

// The nearest value of a floating type.
inline float rounded(DType type, float value) {
  if (type == DType::bfloat16) return BFloat16::from(value).value();
  return type == DType::float16 ? Float16::from(value).value() : value;
}

}  // namespace regard::conformance
