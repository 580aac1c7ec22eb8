// One tensor of a C call, on its way to a checked view. Every failure names the argument.
#pragma once

#include <initializer_list>
#include <ostream>

#include "base/error.hpp"
#include "base/view.hpp"
#include "semantics/validate.hpp"

namespace regard {

enum class Access : uint8_t { read, write };

// Up to four sizes, which print as [2, 8, 64].
struct Sizes {
  int rank = 0;
  int64_t size[REGARD_MAX_RANK] = {};

  Sizes() = default;
  Sizes(std::initializer_list<int64_t> sizes) {
    for (const int64_t next : sizes) size[rank++] = next;
  }

  bool operator==(const Sizes&) const = default;
};

std::ostream& operator<<(std::ostream& stream, const Sizes& sizes);

// Which of a tensor's axes is the view's batch, head, row and column.
struct Axes {
  static constexpr int none = -1;
  int batch = none, head = none, row = none, column = none;
};

class Argument {
 public:
  // Checks what holds for any tensor: that it is given, and that its rank, sizes, strides and address
  // describe memory that can exist. One that is written may not overlap itself.
  Argument(const char* name, const regard_tensor& tensor, Purpose purpose, Access access = Access::read);

  static bool given(const regard_tensor& tensor) { return tensor.dtype != REGARD_ABSENT; }

  DType dtype() const { return dtype_; }
  int rank() const { return shape_.rank; }
  const Sizes& shape() const { return shape_; }
  // An axis that it lacks has size 1.
  int32_t size(int axis) const { return axis < 0 ? 1 : static_cast<int32_t>(shape_.size[axis]); }

  // `why` and `legend` go into the message.
  void require_type(std::initializer_list<DType> allowed, const char* why = "") const;
  void require_float() const { require_type({DType::float32, DType::float16, DType::bfloat16}); }
  void require_index() const { require_type({DType::int32, DType::int64}); }
  void require_rank(int rank, const char* legend) const;
  void require_shape(const Sizes& expected, const char* legend) const;

  template <class... Parts>
  [[noreturn]] void reject_shape(const Parts&... rule) const {
    fail(REGARD_INVALID_VALUE, name_, " has shape ", shape_, ", but ", rule...);
  }

  // In these an axis of size 1 has stride 0, whatever the caller gave it.
  View view(Axes axes) const;
  IndexView index_view() const { return {data_, strides_[0], strides_[1], dtype_}; }

 private:
  void take_shape(const regard_tensor& tensor);
  void take_strides(const regard_tensor& tensor, Access access);
  void check_address(Purpose purpose) const;

  const char* name_;
  void* data_;
  DType dtype_ = DType::absent;
  Sizes shape_;
  int64_t elements_ = 1;
  int64_t strides_[REGARD_MAX_RANK] = {};
};

// How a layout orders the axes of q and its like.
struct TokenLayout {
  Axes axes;
  const char* legend;

  int rank() const { return axes.column + 1; }
  Sizes sizes(int32_t batch, int32_t heads, int32_t rows, int32_t columns) const;
};

const TokenLayout& token_layout(regard_layout layout);

// A bias or a mask lines up with the scores from its last axis.
inline Axes broadcast_axes(int rank) { return {rank - 4, rank - 3, rank - 2, rank - 1}; }

}  // namespace regard
