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

// Quick over long runs of poison, in which each byte equals the next.
int64_t count_written(std::span<const std::byte> bytes) {
  constexpr size_t chunk = 4096;
  int64_t count = 0;
  for (size_t first = 0; first < bytes.size(); first += chunk) {
    const auto part = bytes.subspan(first, std::min(chunk, bytes.size() - first));
    if (part[0] == poison && std::memcmp(part.data(), part.data() + 1, part.size() - 1) == 0) continue;
    count += std::ssize(part) - std::ranges::count(part, poison);
  }
  return count;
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

int64_t Geometry::number_of(RowIndex at) const {
  return (at.batch % shape[batch_axis] * shape[head_axis] + at.head % shape[head_axis]) * shape[row_axis] +
         at.row % shape[row_axis];
}

RowIndex Geometry::row_numbered(int64_t number) const {
  const int64_t outer = number / shape[row_axis];
  return {outer / shape[head_axis], outer % shape[head_axis], number % shape[row_axis]};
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
  } else if (dtype == DType::e4m3) {
    gather<Float8>(from, column_step(), values, [](Float8 x) { return x.value(); });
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
  } else if (dtype == DType::e4m3) {
    scatter(to, column_step(), values, [](float x) { return Float8::from(x); });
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

int64_t Tensor::count_strays() const {
  const std::span all(buffer);
  const size_t element = size_of(dtype);
  if (bytes == elements() * element + 2 * guard_bytes) {
    return count_written(all.first(guard_bytes)) + count_written(all.last(guard_bytes));
  }
  int64_t strays = count_written(all);
  const int64_t run = strides[column_axis] == 1 ? columns() : 1;
  for_each_row([&](RowIndex at) {
    for (int64_t j = 0; j < columns(); j += run) {
      strays -= count_written(all.subspan(offset(at) + j * column_step(), run * element));
    }
  });
  return strays;
}

}  // namespace regard::conformance
