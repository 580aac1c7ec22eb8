// A user's score function, as a list of nodes that each use only earlier ones. The last is the new score.
#pragma once

#include "semantics/problem.hpp"

namespace regard {

inline constexpr int32_t most_score_nodes = 128;

// A node is a float32 or an int64. Truth is the integer 1 or 0. An operation's operands have one type, which
// is its own too, but for those that say otherwise.
enum class ScoreOp : uint8_t {
  // With no operand. The score is the scaled dot product; queries and keys count within their sequence.
  score,
  batch,
  head,
  query,
  key,
  real,
  integer,
  // From an integer, which is clamped to the tensor. An empty tensor gives 0.
  load_float,
  load_integer,
  to_real,
  to_integer,  // towards 0, and saturating
  // Of either type.
  add,
  subtract,
  multiply,
  floor_divide,  // as Python's, but that an integer over 0 is 0
  remainder,     // likewise
  minimum,
  maximum,
  absolute,
  // From either type to truth.
  less,
  less_equal,
  equal,
  select,  // the second operand where the first, an integer, is not 0, and otherwise the third
  // Of integers.
  bit_and,
  bit_or,
  bit_xor,
  // Of floats.
  divide,
  power,
  exp,
  log,
  sqrt,
  tanh,
  sin,
  cos,
  erf,
  floor,
  detach,  // its operand, with no derivative
};

struct ScoreNode {
  ScoreOp op = ScoreOp::score;
  bool is_real = true;
  uint8_t operands[3] = {};
  float real = 0;  // the value of a constant
  int64_t integer = 0;
};

}  // namespace regard
