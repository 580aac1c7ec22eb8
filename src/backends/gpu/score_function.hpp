// A score function in a GPU kernel. score_source.hpp hands it to one.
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

// Roughly, of the nodes that vary from score to score.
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

// A longer function, repeated for each of a lane's scores, would take the compiler too long.
inline constexpr int most_unrolled_instructions = 120;

// Only a source that is compiled at run time defines it.
struct CompiledFunction;

// With the integers' type as a constant. Their loads then take no branch, and a compiler can merge and move
// them.
template <class Source>
REGARD_DEVICE ScoreFunction with_known_type(ScoreFunction function) {
  function.integers.dtype = Source::integer_type;
  return function;
}

}  // namespace regard::gpu
