// A score function on a wave's tile.
#pragma once

#include "backends/gpu/score_function.hpp"
#include "backends/tile/fragments.hpp"
#include "backends/tile/params.hpp"

namespace regard::tile {

#if defined(__CUDACC__) || defined(__HIP__)
#define REGARD_DEVICE_CALL __attribute__((device, noinline))
#else
#define REGARD_DEVICE_CALL
#endif

// Maps a tile's rows and columns to the indices that the function is given.
struct TilePlaces {
  int32_t batch, head;
  bool owns_keys;
  // From the tile's first token to the sequence's end. A row or a column beyond that end maps to the last
  // token.
  Interval rows, columns;

  REGARD_DEVICE ScorePlace at(int row, int column) const {
    const int32_t own = rows.begin + lesser(row, rows.end - 1 - rows.begin);
    const int32_t other = columns.begin + lesser(column, columns.end - 1 - columns.begin);
    return {batch, head, owns_keys ? other : own, owns_keys ? own : other};
  }
};

// Whether the function is short enough to unroll for each of a lane's scores.
REGARD_DEVICE constexpr bool is_short(ListedNodes /*nodes*/) { return false; }

template <class Source>
REGARD_DEVICE constexpr bool is_short(CompiledNodes<Source> /*nodes*/) {
  return gpu::instructions_per_score(Source::nodes, CompiledNodes<Source>::size) <=
         gpu::most_unrolled_instructions;
}

// With no `gradients`, a pass turns dot products into the function's values. Otherwise it turns the gradients
// of those values into those of the scaled products.
template <class Arch, class Scores>
struct FunctionPass {
  const Params& params;
  TilePlaces places;
  Scores& products;
  Scores* gradients = nullptr;
  bool adds_to_floats = false;  // only where the rows are queries
  int32_t spread = 0;

  template <Family family>
  REGARD_DEVICE void run() const {
    if constexpr (family == Family::compiled) {
      // The type is named through `family` to defer its use: only a compiled kernel defines it.
      using Source = std::conditional_t<family == Family::compiled, gpu::CompiledFunction, void>;
      run_with(gpu::with_known_type<Source>(params.problem.score_function), CompiledNodes<Source>{});
    } else {
      interpret();
    }
  }

 private:
  // The interpreter is a real call, since its code is too long to inline in every kernel.
  REGARD_DEVICE_CALL void interpret() const {
    const ScoreFunction& given = params.problem.score_function;
    run_with(given, ListedNodes{given.nodes, given.size});
  }

  template <class Nodes>
  REGARD_DEVICE void run_with(const ScoreFunction& tensors, Nodes nodes) const {
    constexpr NodeSet shared = nodes_depending_on(0);
    ScoreEvaluation<gpu::FunctionMath<Arch>, Nodes> function(tensors, nodes);
    function.update(shared, 0, places.at(0, 0));
    gpu::FloatGradients<Arch, Nodes, Role::query, Scores::lane_rows> floats(params.terms, nodes, spread);
    const auto visit = [&](int r, int c) {
      const float value = function.forward(Arch::product(products(r, c), params.problem.scale),
                                           places.at(Scores::row(r), Scores::column(c)), ~shared);
      if (gradients == nullptr) {
        products(r, c) = value;
        return;
      }
      (*gradients)(r, c) = function.backward(
          (*gradients)(r, c), [&](int32_t element, float gradient, int32_t number, const ScoreNode& load) {
            if (adds_to_floats) floats.adder(r)(element, gradient, number, load);
          });
      if (adds_to_floats && r == Scores::lane_rows - 1) floats.end_column();
    };
    constexpr int count = Scores::lane_rows * Scores::lane_columns;
    if constexpr (!is_short(Nodes{})) {
      REGARD_NO_UNROLL
      for (int n = 0; n < count; ++n) visit(n % Scores::lane_rows, n / Scores::lane_rows);
    } else {
      REGARD_UNROLL
      for (int n = 0; n < count; ++n) visit(n % Scores::lane_rows, n / Scores::lane_rows);
    }
    if (adds_to_floats) floats.end_tile();
  }
};

}  // namespace regard::tile
