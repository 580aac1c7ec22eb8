// From dot products to scores: the scale, the soft cap, the bias and ALiBi, in that order. Every back end
// runs this over its own kind of tile, in forward and in backward. The two passes must round alike, or in
// backward a huge score would not cancel against the maximum that forward saved.
//
// A `Tile` has
//   has(Term)                      whether a term is to be applied
//   each(change)                   calls change(x, place...) on each score, or on each vector of them
//   each_with_bias(change)         calls change(x, bias)
//   each_with_distance(change)     calls change(x, slope, distance from the diagonal), where the slope has
//                                  been divided by `ScoreUnits::last`
//   defers_factors                 whether it leaves constant factors out of its scores; see ScoreUnits
//   keep_tanh(tanh, place...)      saves the cap's tanh for the derivatives; only without `defers_factors`
// `Math` has `tanh`, `quotient`, and three ways to multiply: `product` is rounded before it is added to
// anything, `multiply_add` is fused where the hardware can, and `add_product` is whichever of those the back
// end prefers.
#pragma once

#include "semantics/problem.hpp"

namespace regard {

enum class Term : uint8_t { scale, cap, bias, alibi };

// A tile may hold each score divided by a positive factor, its *unit*. The scale or the cap is then folded
// into a multiplication that is needed anyway, such as the one by log2(e) before the exponential.
struct ScoreUnits {
  float into_tanh = 0;  // the scale over the cap
  float capped = 1;     // the unit after the scale and the cap
  float last = 1;       // the unit after the bias

  // The units of a tile that defers its factors. `scales` says whether it applies `Term::scale` itself, which
  // it must not do under a cap.
  static ScoreUnits deferred(const Problem& problem, bool scales) {
    const bool has_cap = problem.softcap != 0;
    const float capped = has_cap ? problem.softcap : scales ? 1 : problem.scale;
    return {has_cap ? problem.scale / problem.softcap : 0, capped, problem.bias.given() ? 1 : capped};
  }
};

REGARD_INLINE bool has_term(const Problem& problem, Term term) {
  if (term == Term::cap) return problem.softcap != 0;
  return term == Term::scale || (term == Term::bias ? problem.bias : problem.slopes).given();
}

// The soft cap's derivative, 1 - tanh^2.
template <class Math, class Real>
REGARD_DEVICE Real cap_derivative(Real tanh) {
  return Math::multiply_add(-tanh, tanh, 1.0F);
}

template <class Math, class Tile>
REGARD_DEVICE void scale_and_cap(const Problem& problem, const Tile& tile, const ScoreUnits& units = {}) {
  if (tile.has(Term::scale)) tile.each([&](auto& x, auto...) { x = Math::product(x, problem.scale); });
  if (!tile.has(Term::cap)) return;
  tile.each([&](auto& x, [[maybe_unused]] auto... place) {
    if constexpr (Tile::defers_factors) {
      x = Math::tanh(Math::product(x, units.into_tanh));
    } else {
      x = Math::tanh(Math::quotient(x, problem.softcap));
      tile.keep_tanh(x, place...);
      x = Math::product(x, problem.softcap);
    }
  });
}

template <class Math, class Tile>
REGARD_DEVICE void add_bias_and_alibi(const Tile& tile, const ScoreUnits& units = {}) {
  const float unit = Tile::defers_factors ? units.capped : 1;
  if (tile.has(Term::bias))
    tile.each_with_bias([=](auto& x, auto bias) { x = Math::add_product(bias, x, unit); });
  if (tile.has(Term::alibi))
    tile.each_with_distance(
        [](auto& x, float slope, auto distance) { x = Math::add_product(x, distance, -slope); });
}

// All four terms, for a tile that has nothing to do between the cap and the bias.
template <class Math, class Tile>
REGARD_DEVICE void apply_score_terms(const Problem& problem, const Tile& tile) {
  scale_and_cap<Math>(problem, tile);
  add_bias_and_alibi<Math>(tile);
}

}  // namespace regard
