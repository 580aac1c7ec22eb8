#include "arch/emu/product.hpp"

#include <vector>

namespace regard::emu {
namespace {

using Matrix = std::array<float, fragment_size>;

const std::vector<float>& float16_values() {
  static const std::vector<float> table = [] {
    std::vector<float> values(size_t{1} << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) {
      values[bits] = Float16{static_cast<uint16_t>(bits)}.value();
    }
    return values;
  }();
  return table;
}

template <class Widen>
Matrix gather(std::span<const LaneProduct> lanes, const Operand* LaneProduct::* which, Widen widen) {
  Matrix matrix;
  const size_t count = fragment_size / lanes.size();
  const uint8_t* place = (lanes.front().*which)->places->data();
  for (const LaneProduct& lane : lanes) {
    for (size_t n = 0; n < count; ++n) matrix[*place++] = widen((lane.*which)->elements[n]);
  }
  return matrix;
}

Matrix gather(std::span<const LaneProduct> lanes, const Operand* LaneProduct::* which, DType type) {
  if (type == DType::bfloat16)
    return gather(lanes, which, [](uint16_t bits) { return BFloat16{bits}.value(); });
  return gather(lanes, which, [values = float16_values().data()](uint16_t bits) { return values[bits]; });
}

Matrix product_of(const Matrix& left, const Matrix& right) {
  using Quad = float __attribute__((vector_size(16)));
  Matrix product;
  for (int row = 0; row < fragment_size; row += arch::side) {
    std::array<Quad, arch::side / 4> sums{};
    for (size_t depth = 0; depth < arch::side; ++depth) {
      decltype(sums) terms;
      __builtin_memcpy(&terms, &right[depth * arch::side], sizeof(terms));
      for (size_t n = 0; n < sums.size(); ++n) sums[n] += left[row + depth] * terms[n];
    }
    __builtin_memcpy(&product[row], &sums, sizeof(sums));
  }
  return product;
}

}  // namespace

void multiply_wave(std::span<const LaneProduct> lanes, DType type, const Places& sum_places) {
  const Matrix product =
      product_of(gather(lanes, &LaneProduct::left, type), gather(lanes, &LaneProduct::right, type));
  const size_t count = fragment_size / lanes.size();
  const uint8_t* place = sum_places.data();
  for (const LaneProduct& lane : lanes) {
    for (size_t n = 0; n < count; ++n) lane.sums[n] += product[*place++];
  }
}

}  // namespace regard::emu
