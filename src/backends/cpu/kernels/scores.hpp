// The scores x of a tile. Forward and backward share this, and so get the same bits: beside a huge score, a
// difference in the last place would overflow the exponential.
#pragma once

#include "arch/simd/math.hpp"
#include "backends/cpu/kernels/visibility.hpp"
#include "backends/cpu/lookahead.hpp"

namespace regard::cpu::REGARD_ISA {

// Replaces each vector of a row by `change(x, column)`.
template <class Change>
REGARD_INLINE void update_row(float* row, int columns, Change change) {
  for (int column = 0; column < columns; column += lanes) {
    store(row + column, change(load<Floats>(row + column), column));
  }
}

// Scores become operands where they lie.
REGARD_INLINE Operand* as_operands(float* row) { return reinterpret_cast<Operand*>(row); }
REGARD_INLINE Matrix<Word> as_words(Matrix<float> x) { return {reinterpret_cast<Word*>(x.data), x.pitch}; }

class Scores {
 public:
  Scores(Scratch& scratch, const Problem& problem, const Entry& entry, int rows, int columns)
      : problem_(problem),
        entry_(entry),
        visibility_(scratch, problem, entry),
        bias_(scratch, problem.bias, columns) {
    if (problem.softcap > 0) softcap_slopes_ = take_matrix<float>(scratch, rows, columns);
  }

  Tile trim(const BoundedPanel& panel, Interval block) { return visibility_.trim(panel, block); }

  // Says that the tile of this panel and block comes next.
  void expect(const BoundedPanel& bounded, Interval block, Prefetcher& ahead) const {
    const Interval keys = bounded.any_sees & block;
    if (problem_.bias.given()) expect_pairs(ahead, entry_, problem_.bias, bounded.panel, keys);
    if (problem_.mask.given()) expect_pairs(ahead, entry_, problem_.mask, bounded.panel, keys);
  }

  // What makes a tile's scaled dot products, from its queries as rows and its keys transposed.
  Product product(const Tile& tile, Matrix<Word> q, Matrix<Word> k, Matrix<float> x) const {
    return {.a = q,
            .b = k,
            .c = x,
            .rows = tile.rows(),
            .columns = tile.columns(),
            .depth = words_for(problem_.dim),
            .scale = problem_.scale};
  }

  // Turns those of the tile last trimmed into scores. Hidden pairs get -inf.
  void complete(const Tile& tile, Matrix<float> x) {
    if (problem_.softcap > 0) apply_softcap(tile, x);
    if (problem_.bias.given()) add_bias(tile, x);
    if (problem_.slopes.given()) subtract_distances(tile, x);
    visibility_.hide(tile, x);
  }

  // The derivative of the soft cap at each score last completed.
  Matrix<float> softcap_slopes() const { return softcap_slopes_; }

 private:
  void apply_softcap(const Tile& tile, Matrix<float> scores) {
    const float cap = problem_.softcap;
    for (int row = 0; row < tile.rows(); ++row) {
      float* slopes = softcap_slopes_[row];
      update_row(scores[row], tile.columns(), [&](Floats x, int column) {
        const Floats squashed = hyperbolic_tangent(x / cap);
        store(slopes + column, multiply_add(-squashed, squashed, splat(1.0F)));
        return cap * squashed;
      });
    }
  }

  void add_bias(const Tile& tile, Matrix<float> scores) {
    bias_.list_pairs(entry_, tile.panel, tile.keys);
    const int columns = tile.columns();
    with_type(bias_.dtype(), [&]<class T>(T) {
      for (int row = 0; row < bias_.count(); ++row) {
        const T* bias = bias_.row<T>(row);
        update_row(scores[row], columns,
                   [&](Floats x, int column) { return x + load_floats(bias + column, columns - column); });
      }
    });
  }

  // ALiBi.
  void subtract_distances(const Tile& tile, Matrix<float> scores) {
    const int32_t first = tile.keys.begin;
    const int32_t* positions = entry_.key_positions;
    tile.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      const float slope = problem_.slopes.load(problem_.slopes.offset(entry_.batch, head));
      const Ints diagonal = splat(entry_.query(problem_.band, i).position);
      update_row(scores[row], tile.columns(), [&](Floats x, int column) {
        const Ints key =
            positions != nullptr ? load<Ints>(positions + first + column) : first + column + lane_numbers();
        const Bits ahead = bits_as<Bits>(key) - bits_as<Bits>(diagonal);
        return x - slope * __builtin_convertvector(key > diagonal ? ahead : -ahead, Floats);
      });
    });
  }

  const Problem& problem_;
  const Entry& entry_;
  Visibility visibility_;
  Rows bias_;

  Matrix<float> softcap_slopes_;
};

}  // namespace regard::cpu::REGARD_ISA
