// What a kernel may do to each tile beyond plain attention, as bits that one register can hold.
#pragma once

#include "base/portable.hpp"

namespace regard::hopper {

struct Extras {
  static constexpr uint32_t cap = 1 << 0;
  static constexpr uint32_t precise_cap = 1 << 1;  // the hardware's tanh will not do
  static constexpr uint32_t cap_slope = 1 << 2;    // which every gradient but the bias's goes through
  static constexpr uint32_t scale = 1 << 3;        // it is not safely positive, so it cannot be a unit
  static constexpr uint32_t k_descale = 1 << 4;

  static constexpr uint32_t mapped_bias = 1 << 5;        // arrives in shared memory
  static constexpr uint32_t mapped_float_bias = 1 << 6;  // in two halves, each the size of a 16-bit tile
  static constexpr uint32_t strided_bias = 1 << 7;
  static constexpr uint32_t key_bias = 1 << 8;  // float32, and the same for all queries
  static constexpr uint32_t relative_bias = 1 << 9;
  static constexpr uint32_t alibi = 1 << 10;
  static constexpr uint32_t alibi_in_segments = 1 << 11;

  static constexpr uint32_t dropout = 1 << 12;
  static constexpr uint32_t dropout_off_grid = 1 << 13;  // its origin is not on a cell's edge

  static constexpr uint32_t bias_gradient = 1 << 14;
  static constexpr uint32_t key_bias_gradient = 1 << 15;
  static constexpr uint32_t relative_bias_gradient = 1 << 16;

  // A bias that is one row of floats for a whole tile.
  static constexpr uint32_t bias_lines = key_bias | relative_bias;
  static constexpr uint32_t line_gradients = key_bias_gradient | relative_bias_gradient;

  uint32_t bits = 0;

  REGARD_INLINE constexpr bool has(uint32_t any) const { return (bits & any) != 0; }
  REGARD_INLINE constexpr void set(uint32_t bit, bool on) { bits = on ? bits | bit : bits & ~bit; }
};

}  // namespace regard::hopper
