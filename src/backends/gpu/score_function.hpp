// How a GPU kernel evaluates a score function. score_source.hpp is the host's side.
#pragma once

#include "backends/gpu/math.hpp"
#include "semantics/score_evaluation.hpp"

namespace regard::gpu {

template <class Arch>
struct ElementaryOf : StandardMath<float> {};
template <class Arch>
  requires requires { typename Arch::Elementary; }
struct ElementaryOf<Arch> : Arch::Elementary {};

// Products are never fused, so that forward and backward round alike.
template <class Arch>
struct FunctionMath : ElementaryOf<Arch> {
  REGARD_DEVICE static float product(float a, float b) { return Arch::product(a, b); }
  REGARD_DEVICE static float tanh(float a) { return Math<Arch>::tanh(a); }
};

// A rough count of instructions, over the nodes that vary from score to score.
REGARD_INLINE constexpr int instructions_per_score(const ScoreNode* nodes, int32_t size) {
  int instructions = 0;
  for (int32_t n = 0; n < size; ++n) {
    using enum ScoreOp;
    const ScoreOp op = nodes[n].op;
    const bool is_long = op == floor_divide || op == remainder || op == power || op == sin || op == cos;
    if (nodes[n].depends_on != 0) instructions += is_long ? 80 : op >= divide ? 20 : 3;
  }
  return instructions;
}

// A longer function runs in a loop, since unrolling it for each of a lane's scores would take too long to
// compile.
inline constexpr int most_unrolled_instructions = 120;

// Only a source that is compiled at run time defines it.
struct CompiledFunction;

// Makes the type of the function's integers a compile-time constant. Their loads then need no branch, so the
// compiler can merge and hoist them.
template <class Source>
REGARD_DEVICE ScoreFunction with_known_type(ScoreFunction function) {
  function.integers.dtype = Source::integer_type;
  return function;
}

}  // namespace regard::gpu
