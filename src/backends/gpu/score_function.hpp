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

// Only a source that is compiled at run time defines it.
struct CompiledFunction;

}  // namespace regard::gpu
