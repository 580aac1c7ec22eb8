// The work that a kernel may do on each tile beyond plain attention, as bits that fit in one register.
// `Tiling::extras` says which are compiled into a kernel, and `Params::extras` which a launch uses.
#pragma once

#include "base/portable.hpp"

namespace regard::hopper {

struct Extras {
  static constexpr uint32_t cap = 1 << 0;
  static constexpr uint32_t precise_cap = 1 << 1;  // the hardware's tanh is not accurate enough
  static constexpr uint32_t cap_slope = 1 << 2;    // ds is multiplied by tanh's derivative; not for dbias
  static constexpr uint32_t scale = 1 << 3;        // an extreme scale, which cannot be deferred to exp2
  static constexpr uint32_t k_descale = 1 << 4;

  static constexpr uint32_t mapped_bias = 1 << 5;        // 16-bit tiles that TMA brings to shared memory
  static constexpr uint32_t mapped_float_bias = 1 << 6;  // the same in float32, as two half tiles
  // The bias is read from global memory, an element at a time.
  static constexpr uint32_t strided_bias = 1 << 7;
  // The bias is float32, and the same for all queries.
  static constexpr uint32_t key_bias = 1 << 8;
  static constexpr uint32_t relative_bias = 1 << 9;
  static constexpr uint32_t alibi = 1 << 10;
  static constexpr uint32_t alibi_in_segments = 1 << 11;

  static constexpr uint32_t dropout = 1 << 12;
  static constexpr uint32_t dropout_off_grid = 1 << 13;  // the origin is no multiple of 16; see dropout.cuh

  static constexpr uint32_t bias_gradient = 1 << 14;
  static constexpr uint32_t key_bias_gradient = 1 << 15;
  static constexpr uint32_t relative_bias_gradient = 1 << 16;

  // The biases for which one row of floats serves a whole tile; see bias_lines.cuh.
  static constexpr uint32_t bias_lines = key_bias | relative_bias;
  static constexpr uint32_t line_gradients = key_bias_gradient | relative_bias_gradient;

  uint32_t bits = 0;

  REGARD_INLINE constexpr bool has(uint32_t any) const { return (bits & any) != 0; }
  REGARD_INLINE constexpr void set(uint32_t bit, bool on) { bits = on ? bits | bit : bits & ~bit; }
};

}  // namespace regard::hopper
