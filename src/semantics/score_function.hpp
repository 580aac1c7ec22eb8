// A user's score function, as a list of nodes that each use only earlier ones. The last is the new score.
#pragma once

#include "semantics/problem.hpp"

namespace regard {

inline constexpr int32_t most_score_nodes = 128;

// A node is a float32 or an int64, and a comparison gives the integer 1 or 0. An operation's operands and its
// result have one type, unless a comment here says otherwise.
enum class ScoreOp : uint8_t {
  // With no operand. The score is the scaled dot product; queries and keys count within their sequence.
  score,
  batch,
  head,
  query,
  key,
  real,
  integer,
  // A load takes an integer index, which is clamped to the tensor. An empty tensor gives 0.
  load_float,
  load_integer,
  to_real,
  to_integer,  // towards 0, and saturating
  // Of either type.
  add,
  subtract,
  multiply,
  floor_divide,  // as in Python, except that an integer divided by 0 gives 0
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

inline constexpr int32_t score_op_count = static_cast<int32_t>(ScoreOp::detach) + 1;

struct ScoreNode {
  // Bits of `depends_on`. With none, a node is the same for all scores of a head.
  static constexpr uint8_t on_score = 1, on_query = 2, on_key = 4;
  // Bits of `derivatives`.
  static constexpr uint8_t by_score = 1, by_floats = 2;

  ScoreOp op = ScoreOp::score;
  bool is_real = true;
  uint8_t operands[3] = {};  // 0 where it has none
  float real = 0;            // the value of a constant
  int64_t integer = 0;
  bool of_reals = false;  // its first operand's type
  uint8_t depends_on = 0;
  uint8_t derivatives = 0;  // the derivatives of the node that may be nonzero
};

REGARD_INLINE constexpr int operand_count(ScoreOp op) {
  if (op <= ScoreOp::integer) return 0;
  if (op == ScoreOp::select) return 3;
  return op <= ScoreOp::to_integer || op == ScoreOp::absolute || op >= ScoreOp::exp ? 1 : 2;
}

}  // namespace regard
