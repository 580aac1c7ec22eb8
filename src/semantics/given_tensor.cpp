#include "semantics/given_tensor.hpp"

#include <algorithm>
#include <string>

namespace regard {
namespace {

// More than any machine can address, and small enough that no count of bytes made from it overflows.
constexpr int64_t most_elements = int64_t{1} << 56;

Sizes strides_of(const regard_tensor& tensor) {
  Sizes strides;
  strides.rank = tensor.rank;
  std::copy_n(tensor.strides, tensor.rank, strides.size);
  return strides;
}

// min(a * b, most_elements) without overflow, for values that are not negative.
int64_t capped_product(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? most_elements : std::min(product, most_elements);
}

std::string alternatives(std::initializer_list<DType> types) {
  std::string text;
  for (const DType& type : types) {
    if (!text.empty()) text += &type + 1 == types.end() ? " or " : ", ";
    text += name_of(type);
  }
  return text;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Sizes& sizes) {
  stream << '[';
  for (int axis = 0; axis < sizes.rank; ++axis) stream << (axis > 0 ? ", " : "") << sizes.size[axis];
  return stream << ']';
}

GivenTensor::GivenTensor(std::string_view name, const regard_tensor& tensor, bool written)
    : name_(name), data_(tensor.data) {
  if (tensor.dtype == REGARD_ABSENT)
    fail(REGARD_INVALID_VALUE, name, " is not given, but this call needs it");
  if (tensor.dtype < REGARD_FLOAT32 || tensor.dtype > REGARD_FLOAT8_E4M3) {
    fail(REGARD_INVALID_TYPE, name, " has type ", tensor.dtype, ", but must have one of regard_dtype's");
  }
  dtype_ = static_cast<DType>(tensor.dtype);
  take_shape(tensor);
  take_strides(tensor, written);
  check_address();
}

void GivenTensor::take_shape(const regard_tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > REGARD_MAX_RANK) {
    fail(REGARD_INVALID_VALUE, name_, " has ", tensor.rank, " axes, but may have 0 to ",
         int{REGARD_MAX_RANK});
  }
  shape_.rank = tensor.rank;
  for (int axis = 0; axis < rank(); ++axis) shape_.size[axis] = tensor.shape[axis];

  int64_t extent = 1;  // counts an empty axis as 1, since loops over the other axes still run
  for (int axis = 0; axis < rank(); ++axis) {
    const int64_t size = shape_.size[axis];
    if (size < 0 || size > INT32_MAX) reject_shape("each size must be from 0 to 2^31 - 1");
    extent = capped_product(extent, std::max<int64_t>(size, 1));
    elements_ = capped_product(elements_, size);
  }
  if (extent == most_elements) reject_shape("its sizes must multiply to less than 2^56");
}

void GivenTensor::take_strides(const regard_tensor& tensor, bool written) {
  const auto reject = [&](const char* rule) {
    fail(REGARD_INVALID_VALUE, name_, " has shape ", shape_, " and strides ", strides_of(tensor), ", but ",
         rule);
  };
  if (elements_ == 0) {
    // Frameworks give an empty tensor any strides. These suit every kernel.
    strides_[rank() - 1] = size(rank() - 1) > 1 ? 1 : 0;
    return;
  }
  int64_t span = 1;
  bool repeats = false;
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) == 1) continue;
    strides_[axis] = std::clamp(tensor.strides[axis], -most_elements, most_elements);
    span += capped_product(std::abs(strides_[axis]), size(axis) - 1);
    repeats |= strides_[axis] == 0;
  }
  if (span >= most_elements) reject("it must span less than 2^56 elements");
  if (written && (repeats || span < elements_)) {
    reject("it is written, so no two of its elements may share an address");
  }
}

void GivenTensor::check_address() const {
  if (elements_ == 0) return;
  if ((reinterpret_cast<uintptr_t>(data_) & (size_of(dtype_) - 1)) != 0) {
    fail(REGARD_INVALID_VALUE, name_, " is at ", data_, ", but must be aligned to its element size, ",
         size_of(dtype_));
  }
}

void GivenTensor::require_type(std::initializer_list<DType> allowed, const char* why) const {
  if (std::ranges::find(allowed, dtype_) != allowed.end()) return;
  fail(REGARD_INVALID_TYPE, name_, " is ", name_of(dtype_), ", but must be ", alternatives(allowed), why);
}

View GivenTensor::view(ViewAxes axes) const {
  const auto stride = [&](int axis) { return axis < 0 ? 0 : strides_[axis]; };
  return {data_, stride(axes.batch), stride(axes.head), stride(axes.row), stride(axes.column), dtype_};
}

}  // namespace regard
