#include "conformance/tensor.hpp"

#include <algorithm>
#include <cstring>

namespace regard::conformance {
namespace {

std::vector<Axis> innermost_first(std::vector<Axis> axes, Storage storage) {
  std::reverse(axes.begin(), axes.end());
  if (storage == Storage::transposed) std::reverse(axes.begin() + 1, axes.end());
  if (storage == Storage::column_major || storage == Storage::heads_inner) {
    const Axis inner = storage == Storage::column_major ? row_axis : head_axis;
    const auto found = std::find(axes.begin(), axes.end(), inner);
    if (found != axes.end()) std::rotate(axes.begin(), found, found + 1);
  }
  return axes;
}

Extents strides_for(const std::vector<Axis>& axes, const Extents& shape, Storage storage) {
  constexpr int64_t padding = 16;
  Extents strides{};
  if (storage == Storage::broadcast) return strides;
  int64_t step = storage == Storage::spaced ? 2 : 1;
  for (const Axis axis : innermost_first(axes, storage)) {
    if (storage == Storage::shared_heads && axis == head_axis) continue;
    strides[axis] = storage == Storage::reversed ? -step : step;
    step *= std::max<int64_t>(shape[axis], 1);
    if (storage == Storage::padded && axis == axes.back()) step = round_up(step, padding) + padding;
  }
  if (storage == Storage::far) strides[row_axis] = int64_t{1} << 30;
  return strides;
}

template <class Stored, class Decode>
void gather(const std::byte* from, int64_t step, std::span<float> values, Decode decode) {
  for (float& value : values) {
    Stored stored;
    std::memcpy(&stored, from, sizeof stored);
    value = decode(stored);
    from += step;
  }
}

template <class Encode>
void scatter(std::byte* to, int64_t step, std::span<const float> values, Encode encode) {
  for (const float value : values) {
    const auto stored = encode(value);
    std::memcpy(to, &stored, sizeof stored);
    to += step;
  }
}

}  // namespace

Geometry::Geometry(DType type, std::vector<Axis> order, Extents extents, Storage storage, int skew)
    : dtype(type), axes(std::move(order)), shape(extents), strides(strides_for(axes, shape, storage)) {
  int64_t before = storage == Storage::unaligned ? skew : 0;
  int64_t after = 1;
  for (const Axis axis : axes) {
    const int64_t reach = std::max<int64_t>(shape[axis] - 1, 0) * strides[axis];
    (reach < 0 ? before : after) += std::abs(reach);
  }
  origin = static_cast<int64_t>(guard_bytes) + before * size_of(dtype);
  bytes = origin + after * size_of(dtype) + guard_bytes;
}

int64_t Geometry::offset(RowIndex at) const {
  const auto along = [&](Axis axis, int64_t index) { return shape[axis] == 1 ? 0 : index * strides[axis]; };
  return origin +
         (along(batch_axis, at.batch) + along(head_axis, at.head) + along(row_axis, at.row)) * size_of(dtype);
}

regard_tensor Geometry::describe(std::byte* buffer) const {
  regard_tensor tensor{buffer != nullptr ? buffer + origin : nullptr, static_cast<regard_dtype>(dtype)};
  for (const Axis axis : axes) {
    tensor.shape[tensor.rank] = shape[axis];
    tensor.strides[tensor.rank++] = strides[axis];
  }
  return tensor;
}

void Tensor::read(RowIndex at, std::span<float> values) const {
  const std::byte* from = buffer.data() + offset(at);
  if (dtype == DType::bfloat16) {
    gather<BFloat16>(from, column_step(), values, [](BFloat16 x) { return x.value(); });
  } else if (dtype == DType::float16) {
    gather<Float16>(from, column_step(), values, [](Float16 x) { return x.value(); });
  } else if (dtype == DType::boolean) {
    gather<uint8_t>(from, column_step(), values, [](uint8_t x) { return x != 0 ? 1.0F : 0.0F; });
  } else {
    gather<float>(from, column_step(), values, [](float x) { return x; });
  }
}

void Tensor::write(RowIndex at, std::span<const float> values) {
  std::byte* to = buffer.data() + offset(at);
  if (dtype == DType::bfloat16) {
    scatter(to, column_step(), values, [](float x) { return BFloat16::from(x); });
  } else if (dtype == DType::float16) {
    scatter(to, column_step(), values, [](float x) { return Float16::from(x); });
  } else if (dtype == DType::boolean) {
    // Any byte but 0 is true, so some are not 1.
    scatter(to, column_step(), values,
            [](float x) { return static_cast<uint8_t>(x > 2 ? 0x82 : int{x > 0}); });
  } else {
    scatter(to, column_step(), values, [](float x) { return x; });
  }
}

float Tensor::first_of(RowIndex at) const {
  float value = 0;
  read(at, {&value, 1});
  return value;
}

void Tensor::write_indices(std::span<const int64_t> values) {
  auto next = values.begin();
  for_each_row([&](RowIndex at) {
    for (int64_t j = 0; j < columns(); ++j, ++next) {
      const auto narrow = static_cast<int32_t>(*next);
      const void* from = dtype == DType::int32 ? static_cast<const void*>(&narrow) : &*next;
      std::memcpy(&buffer[offset(at) + j * column_step()], from, size_of(dtype));
    }
  });
}

int64_t Tensor::erase_and_count_strays() {
  const int64_t run = strides[column_axis] == 1 ? columns() : 1;
  for_each_row([&](RowIndex at) {
    for (int64_t j = 0; j < columns(); j += run) {
      std::fill_n(&buffer[offset(at) + j * column_step()], run * size_of(dtype), poison);
    }
  });
  const bool uniform = std::memcmp(buffer.data(), buffer.data() + 1, bytes - 1) == 0;
  if (uniform && buffer[0] == poison) return 0;
  return std::ssize(buffer) - std::count(buffer.begin(), buffer.end(), poison);
}

}  // namespace regard::conformance
