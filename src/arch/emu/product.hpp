// The emulated matrix unit.
#pragma once

#include <array>
#include <span>

#include "arch/kernel.hpp"

namespace regard::emu {

inline constexpr int fragment_size = arch::side * arch::side;

// Lists a wave's elements of a fragment, lane after lane, each as 16 * row + column.
using Places = std::array<uint8_t, fragment_size>;

template <class PlaceOf>
constexpr Places places(PlaceOf place_of) {
  Places list{};
  for (int n = 0; n < fragment_size; ++n) list[n] = static_cast<uint8_t>(place_of(n));
  return list;
}

// One lane's part of a fragment of 16-bit elements.
struct Operand {
  alignas(16) std::array<uint16_t, 8> elements;
  const Places* places;
};

struct LaneProduct {
  float* sums;
  const Operand* left;
  const Operand* right;
};

// sums += left * right, for a whole wave.
void multiply_wave(std::span<const LaneProduct> lanes, DType type, const Places& sum_places);

}  // namespace regard::emu
