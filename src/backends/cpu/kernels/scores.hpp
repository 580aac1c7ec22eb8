// The scores x of a tile. Forward and backward share this, and so get the same bits: beside a huge score, a
// difference in the last place would overflow the exponential.
#pragma once

#include "arch/simd/math.hpp"
#include "backends/cpu/kernels/score_interpreter.hpp"
#include "backends/cpu/lookahead.hpp"
#include "semantics/scores.hpp"

namespace regard::cpu::REGARD_ISA {

// Replaces each vector of a row by `change(x, column)`.
template <class Change>
REGARD_INLINE void update_row(float* row, int columns, Change change) {
  for (int column = 0; column < columns; column += lanes) {
    store(row + column, change(load<Floats>(row + column), column));
  }
}

// Calls `change(x, elements)` on each vector of a tile, with those of a tensor that has one for each pair.
template <class Change>
void update_with_pairs(Matrix<float> x, const Tile& tile, const Entry& entry, Rows& rows, Change change) {
  rows.list_pairs(entry, tile.panel, tile.keys);
  const int columns = tile.columns();
  with_type(rows.dtype(), [&]<class T>(T) {
    for (int row = 0; row < rows.count(); ++row) {
      const T* elements = rows.row<T>(row);
      float* values = x[row];
      in_column_groups<lanes>(columns, [&](int column, int count) __attribute__((always_inline)) {
        auto value = load<Floats>(values + column);
        change(value, load_floats(elements + column, count));
        store(values + column, value);
      });
    }
  });
}

// One head's rows of a tile. Each diagonal has one element of a relative bias, from the lower left corner on.
struct Diagonals {
  static constexpr int capacity = max_panel_rows + max_block_keys + lanes;

  int32_t head;
  Matrix<float> tile;
  int rows, count;
  int64_t first_place;

  int first_of(int row) const { return rows - 1 - row; }
};

template <class Visit>
void for_each_head(const Problem& problem, const Tile& tile, Matrix<float> x, Visit visit) {
  const auto [heads, queries] = tile.panel;
  const int rows = queries.size();
  for (int n = 0; n < heads.size(); ++n) {
    visit(Diagonals{heads.begin + n, x.from(n * rows), rows, rows - 1 + tile.columns(),
                    problem.relative_place(queries.end - 1, tile.keys.begin)});
  }
}

// A row of scores is overwritten in place by the operands of the next product.
REGARD_INLINE Operand* as_operands(float* row) { return reinterpret_cast<Operand*>(row); }
REGARD_INLINE Matrix<Word> as_words(Matrix<float> x) { return {reinterpret_cast<Word*>(x.data), x.pitch}; }

struct VectorMath {
  REGARD_INLINE static Floats product(Floats a, float b) { return a * b; }
  REGARD_INLINE static Floats quotient(Floats a, float b) { return a / b; }
  REGARD_INLINE static Floats add_product(Floats sum, Floats a, float b) { return sum + a * b; }
  REGARD_INLINE static Floats multiply_add(Floats a, Floats b, float c) {
    return simd::REGARD_ISA::multiply_add(a, b, splat(c));
  }
  REGARD_INLINE static Floats tanh(Floats x) { return hyperbolic_tangent(x); }
};

class Scores {
 public:
  Scores(Scratch& scratch, const Problem& problem, const Entry& entry, int rows, int columns)
      : problem_(problem),
        entry_(entry),
        visibility_(scratch, problem, entry),
        function_(scratch, problem.score_function, entry.batch, rows, columns),
        bias_(scratch, problem.bias, columns) {
    if (problem.softcap > 0) tanhs_ = take_matrix<float>(scratch, rows, columns);
  }

  Tile trim(const BoundedPanel& panel, Interval block) { return visibility_.trim(panel, block); }

  // Prefetches the bias and the mask of the tile that comes next.
  void expect(const BoundedPanel& bounded, Interval block, Prefetcher& ahead) const {
    const Interval keys = bounded.any_sees & block;
    if (problem_.bias.given()) expect_pairs(ahead, entry_, problem_.bias, bounded.panel, keys);
    if (problem_.mask.given()) expect_pairs(ahead, entry_, problem_.mask, bounded.panel, keys);
  }

  float scale(const Panel& panel) const {
    const int32_t kv_head = panel.heads.begin / problem_.group;
    return problem_.scale * descale_of(problem_.q_descale, entry_.batch, kv_head) *
           descale_of(problem_.k_descale, entry_.batch, kv_head);
  }

  // The product that makes a tile's scaled dot products, from its queries as rows and its keys transposed.
  Product product(const Tile& tile, Matrix<Word> q, Matrix<Word> k, Matrix<float> x) const {
    return {.a = q,
            .b = k,
            .c = x,
            .rows = tile.rows(),
            .columns = tile.columns(),
            .depth = words_for(problem_.dim),
            .scale = scale(tile.panel)};
  }

  // Turns the dot products of the tile last trimmed into scores. Hidden pairs get -inf.
  void complete(const Tile& tile, Matrix<float> x) {
    if (problem_.score_function.given()) function_.apply(tile, x);
    apply_score_terms<VectorMath>(problem_, Terms{*this, tile, x});
    if (problem_.relative_bias.given()) add_relative_bias(tile, x);
    visibility_.hide(tile, x);
  }

  // Whether a score and its scaled dot product have different gradients.
  bool is_nonlinear() const { return problem_.softcap > 0 || problem_.score_function.given(); }

  // Turns the scores' gradients into the dot products', in the tile last completed. `dfloats` may be null.
  void pull_back(const Tile& tile, Matrix<float> dx, ExactSums* dfloats) const {
    for (int row = 0; tanhs_.data != nullptr && row < tile.rows(); ++row) {
      const float* tanhs = tanhs_[row];
      update_row(dx[row], tile.columns(), [&](Floats gradient, int column) {
        return gradient != 0 ? gradient * cap_derivative<VectorMath>(load<Floats>(tanhs + column)) : gradient;
      });
    }
    if (problem_.score_function.given()) function_.pull_back(tile, dx, dfloats);
  }

  // The soft cap's tanh of each score last completed. It has no data without a cap.
  Matrix<float> tanhs() const { return tanhs_; }

 private:
  // A tile, as semantics/scores.hpp takes it.
  struct Terms {
    static constexpr bool defers_factors = false;
    Scores& owner;
    const Tile& tile;
    Matrix<float> scores;

    // The product has applied the scale.
    bool has(Term term) const { return term != Term::scale && has_term(owner.problem_, term); }

    void keep_tanh(Floats tanh, int row, int column) const { store(owner.tanhs_[row] + column, tanh); }

    template <class Change>
    REGARD_INLINE void each_in_row(int row, Change change) const {
      update_row(scores[row], tile.columns(), [&](Floats x, int column) { return change(x, column), x; });
    }

    template <class Change>
    void each(Change change) const {
      for (int row = 0; row < tile.rows(); ++row)
        each_in_row(row, [&](Floats& x, int column) { change(x, row, column); });
    }

    template <class Change>
    void each_with_bias(Change change) const {
      update_with_pairs(scores, tile, owner.entry_, owner.bias_, change);
    }

    template <class Change>
    void each_with_distance(Change change) const {
      const View& slopes = owner.problem_.slopes;
      const Entry& entry = owner.entry_;
      const int32_t first = tile.keys.begin;
      const int32_t* positions = entry.key_positions;
      tile.panel.for_each_row([&](int row, int32_t head, int32_t i) {
        const float slope = slopes.load(slopes.offset(entry.batch, head));
        const Ints diagonal = splat(entry.query(owner.problem_.band, i).position);
        each_in_row(row, [&](Floats& x, int column) {
          const Ints key =
              positions != nullptr ? load<Ints>(positions + first + column) : first + column + lane_numbers();
          const Bits ahead = bits_as<Bits>(key) - bits_as<Bits>(diagonal);
          change(x, slope, __builtin_convertvector(key > diagonal ? ahead : -ahead, Floats));
        });
      });
    }
  };

  void add_relative_bias(const Tile& tile, Matrix<float> x) const {
    const View& bias = problem_.relative_bias;
    for_each_head(problem_, tile, x, [&](const Diagonals& diagonals) {
      float terms[Diagonals::capacity];
      const float* first = bias.at<float>(bias.offset(entry_.batch, diagonals.head, diagonals.first_place));
      for (int n = 0; n < diagonals.count; ++n) terms[n] = first[n * bias.row_stride];
      store(terms + diagonals.count, Floats{});
      for (int row = 0; row < diagonals.rows; ++row) {
        const float* own = terms + diagonals.first_of(row);
        update_row(diagonals.tile[row], tile.columns(),
                   [&](Floats score, int column) { return score + load<Floats>(own + column); });
      }
    });
  }

  const Problem& problem_;
  const Entry& entry_;
  Visibility visibility_;
  ScoreInterpreter function_;
  Rows bias_;

  Matrix<float> tanhs_;
};

}  // namespace regard::cpu::REGARD_ISA
