// Checks one tensor of a C call, and makes a view of it. Every failure names the argument.
#pragma once

#include <initializer_list>
#include <ostream>

#include "base/error.hpp"
#include "base/view.hpp"
#include "semantics/problem.hpp"

namespace regard {

// Up to four sizes, which print as [2, 8, 64].
struct Sizes {
  int rank = 0;
  int64_t size[REGARD_MAX_RANK] = {};

  bool operator==(const Sizes&) const = default;
};

std::ostream& operator<<(std::ostream& stream, const Sizes& sizes);

// Which of a tensor's axes is the view's batch, head, row and column, or -1 where none is.
struct ViewAxes {
  int batch, head, row, column;
};

class GivenTensor {
 public:
  // Checks what holds for any tensor: that it is given, and that its rank, sizes, strides and address
  // describe memory that can exist. One that is written may not overlap itself.
  GivenTensor(std::string_view name, const regard_tensor& tensor, bool written);

  DType dtype() const { return dtype_; }
  int rank() const { return shape_.rank; }
  const Sizes& shape() const { return shape_; }
  Shape shape(ViewAxes axes) const {
    return {size(axes.batch), size(axes.head), size(axes.row), size(axes.column)};
  }
  // A negative `axis` stands for one that the tensor lacks, whose size is 1.
  int32_t size(int axis) const { return axis < 0 ? 1 : static_cast<int32_t>(shape_.size[axis]); }

  // `why` is appended to the error message.
  void require_type(std::initializer_list<DType> allowed, const char* why = "") const;

  template <class... Parts>
  [[noreturn]] void reject_shape(const Parts&... rule) const {
    fail(REGARD_INVALID_VALUE, name_, " has shape ", shape_, ", but ", rule...);
  }

  // In both views an axis of size 1 has stride 0, whatever the caller gave it.
  View view(ViewAxes axes) const;
  IndexView index_view() const { return {data_, strides_[0], strides_[1], dtype_}; }

 private:
  void take_shape(const regard_tensor& tensor);
  void take_strides(const regard_tensor& tensor, bool written);
  void check_address() const;

  std::string_view name_;
  void* data_;
  DType dtype_ = DType::absent;
  Sizes shape_;
  int64_t elements_ = 1;
  int64_t strides_[REGARD_MAX_RANK] = {};
};

}  // namespace regard
