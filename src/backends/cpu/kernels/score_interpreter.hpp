// A score function and its derivatives, a node at a time over a row of a tile. Each node's loop knows its
// operation, so the compiler makes vector code of the cheap ones.
#pragma once

#include "arch/simd/math.hpp"
#include "backends/cpu/kernels/visibility.hpp"
#include "semantics/score_arithmetic.hpp"

namespace regard::cpu::REGARD_ISA {

// This instruction set's own copy of `StandardMath`. A shared one might be linked from another set's object.
struct ElementMath {
  using Real = float;
  static float product(float a, float b) { return a * b; }
  static float quotient(float a, float b) { return a / b; }
  static float fmod(float a, float b) { return __builtin_fmodf(a, b); }
  static float pow(float a, float b) { return __builtin_powf(a, b); }
  static float exp(float a) { return __builtin_expf(a); }
  static float log(float a) { return __builtin_logf(a); }
  static float sqrt(float a) { return __builtin_sqrtf(a); }
  static float tanh(float a) { return __builtin_tanhf(a); }
  static float sin(float a) { return __builtin_sinf(a); }
  static float cos(float a) { return __builtin_cosf(a); }
  static float erf(float a) { return __builtin_erff(a); }
  static float floor(float a) { return __builtin_floorf(a); }
};

// Gathers one tile's terms of dscore_floats by element, since each addition to the shared sums is atomic.
class TileSums {
 public:
  TileSums(Scratch& scratch, ExactSums* totals)
      : totals_(totals), slots_(scratch.take_zeros<Slot>(totals != nullptr ? capacity : 0)) {}

  void add(int32_t element, float term) {
    if (element < 0 || term == 0) return;
    Slot& slot = slots_[element % capacity];
    if (slot.element != element) {
      flush(slot);
      slot = {element, 0};
    }
    slot.sum += term;
  }

  void flush() const {
    for (int n = 0; totals_ != nullptr && n < capacity; ++n) flush(slots_[n]);
  }

 private:
  static constexpr int capacity = 1024;

  struct Slot {
    int32_t element;
    double sum;
  };

  void flush(const Slot& slot) const {
    if (slot.sum != 0) totals_->add(0, 0, slot.element, static_cast<float>(slot.sum));
  }

  ExactSums* totals_;
  Slot* slots_;
};

class ScoreInterpreter {
 public:
  ScoreInterpreter(Scratch& scratch, const ScoreFunction& function, int32_t batch, int rows, int columns)
      : function_(function), batch_(batch) {
    if (!function.given()) return;
    scores_ = take_matrix<float>(scratch, rows, columns);
    reals_ = take_matrix<float>(scratch, function.size, columns);
    integers_ = take_matrix<int64_t>(scratch, function.size, columns);
    gradients_ = take_matrix<float>(scratch, function.size, columns);
  }

  // Replaces a tile's scaled dot products by the function's values.
  void apply(const Tile& tile, Matrix<float> x) const {
    const int columns = round_up(tile.columns(), lanes);
    tile.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      __builtin_memcpy(scores_[row], x[row], columns * sizeof(float));
      evaluate_row(tile, row, {batch_, head, i, tile.keys.begin});
      __builtin_memcpy(x[row], reals_[function_.size - 1], columns * sizeof(float));
    });
  }

  // Replaces the gradients of those values, in the tile last applied to, by those of the dot products.
  void pull_back(const Tile& tile, Matrix<float> dx, ExactSums* dfloats) const {
    Scratch scratch;
    TileSums sums(scratch, dfloats);
    const int wanted = ScoreNode::by_score | (dfloats != nullptr ? ScoreNode::by_floats : 0);
    tile.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      evaluate_row(tile, row, {batch_, head, i, tile.keys.begin});
      sweep_row(dx[row], round_up(tile.columns(), lanes), wanted, sums);
    });
    sums.flush();
  }

 private:
  using Arithmetic = ScoreArithmetic<ElementMath>;

  static bool varies_in_row(const ScoreNode& node) {
    return (node.depends_on & (ScoreNode::on_score | ScoreNode::on_key)) != 0;
  }

  template <class Step>
  REGARD_INLINE static void for_each_column(int columns, Step step) {
    for (int first = 0; first < columns; first += lanes) {
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (int lane = 0; lane < lanes; ++lane) step(int64_t{first} + lane);
    }
  }

  // The values of one node along the row. Only those of its own type mean anything.
  struct Values {
    float* reals;
    int64_t* integers;

    REGARD_INLINE Arithmetic::Value operator[](int64_t column) const {
      return {reals[column], integers[column]};
    }
  };

  Values values_of(int number) const { return {reals_[number], integers_[number]}; }

  // A node that depends on neither the query nor the score keeps its values from the head's first row.
  __attribute__((noinline)) void evaluate_row(const Tile& tile, int row, const ScorePlace& first) const {
    const int columns = round_up(tile.columns(), lanes);
    const bool starts_head = first.query == tile.panel.queries.begin;
    for (int number = 0; number < function_.size; ++number) {
      const ScoreNode& node = function_.nodes[number];
      if (!starts_head && (node.depends_on & (ScoreNode::on_score | ScoreNode::on_query)) == 0) continue;
      if (!varies_in_row(node)) {
        evaluate_once(node, first, values_of(number), columns);
      } else if (node.op == ScoreOp::exp) {
        exponentiate(reals_[node.operands[0]], reals_[number], columns);
      } else if (node.op == ScoreOp::tanh) {
        for (int column = 0; column < columns; column += lanes)
          store(reals_[number] + column, hyperbolic_tangent(load<Floats>(reals_[node.operands[0]] + column)));
      } else {
        with_known_op(node.op, [&]<ScoreOp op>(KnownScoreOp<op>) {
          evaluate_each<op>(node, scores_[row], first, values_of(number), columns);
        });
      }
    }
  }

  void evaluate_once(const ScoreNode& node, const ScorePlace& place, Values results, int columns) const {
    const auto [real, integer] =
        Arithmetic::value(node.op, node, function_, 0, place, values_of(node.operands[0])[0],
                          values_of(node.operands[1])[0], values_of(node.operands[2])[0]);
    if (node.is_real) {
      for_each_column(columns, [=, value = real](int64_t column) { results.reals[column] = value; });
    } else {
      for_each_column(columns, [=, value = integer](int64_t column) { results.integers[column] = value; });
    }
  }

  template <ScoreOp op>
  __attribute__((flatten)) void evaluate_each(ScoreNode node, const float* scores, ScorePlace first,
                                              Values results, int columns) const {
    if constexpr (op == ScoreOp::score || op == ScoreOp::key || operand_count(op) > 0) {
      const ScoreFunction function = function_;
      const Values a = values_of(node.operands[0]);
      const Values b = values_of(node.operands[1]);
      const Values c = values_of(node.operands[2]);
      const auto value = [&](int64_t column) {
        const ScorePlace place{first.batch, first.head, first.query,
                               static_cast<int32_t>(first.key + column)};
        return Arithmetic::value(op, node, function, scores[column], place, a[column], b[column], c[column]);
      };
      const auto integers = [&](int64_t column) { results.integers[column] = value(column).integer; };
      // Each branch gets a loop in which the node's types are constants.
      if (node.is_real) return for_each_column(columns, [&](int64_t n) { results.reals[n] = value(n).real; });
      if (op >= ScoreOp::less && op <= ScoreOp::equal && node.of_reals)
        return for_each_column(columns, integers);
      for_each_column(columns, integers);
    }
  }

  static void exponentiate(const float* from, float* to, int columns) {
    for (int column = 0; column < columns; column += lanes) {
      const auto x = load<Floats>(from + column);
      store(to + column, exponential(x));
      for (uint32_t beyond = lane_bits((x < -86) | (x > 87)); beyond != 0; beyond &= beyond - 1) {
        const int lane = __builtin_ctz(beyond);
        to[column + lane] = ElementMath::exp(x[lane]);
      }
    }
  }

  // Reverse-mode differentiation of the row last evaluated, from the last node to the first.
  __attribute__((noinline)) void sweep_row(float* dx, int columns, int wanted, TileSums& dfloats) const {
    const int last = function_.size - 1;
    for (int number = 0; number < last; ++number) {
      if ((function_.nodes[number].derivatives & wanted) != 0)
        __builtin_memset(gradients_[number], 0, columns * sizeof(float));
    }
    __builtin_memcpy(gradients_[last], dx, columns * sizeof(float));
    __builtin_memset(dx, 0, columns * sizeof(float));
    for (int number = last; number >= 0; --number) {
      const ScoreNode& node = function_.nodes[number];
      if ((node.derivatives & wanted) == 0) continue;
      const float* gradients = gradients_[number];
      if (node.op == ScoreOp::score) {
        for_each_column(columns, [=](int64_t column) { dx[column] += gradients[column]; });
      } else if (node.op == ScoreOp::load_float) {
        add_to_floats(node, gradients, columns, dfloats);
      } else {
        with_known_op(node.op, [&]<ScoreOp op>(KnownScoreOp<op>) {
          unrolled<op >= ScoreOp::add ? operand_count(op) : 0>([&](auto operand) {
            if ((function_.nodes[node.operands[operand]].derivatives & wanted) != 0)
              add_share<op, operand>(number, columns);
          });
        });
      }
    }
  }

  template <ScoreOp op, int operand>
  __attribute__((flatten)) void add_share(int number, int columns) const {
    const ScoreNode& node = function_.nodes[number];
    const float* gradients = gradients_[number];
    const float* results = reals_[number];
    const Values a = values_of(node.operands[0]);
    const Values b = values_of(node.operands[1]);
    float* sums = gradients_[node.operands[operand]];
    for_each_column(columns, [&](int64_t column) {
      sums[column] +=
          Arithmetic::shares(op, gradients[column], results[column], a[column], b[column]).of[operand];
    });
  }

  void add_to_floats(const ScoreNode& node, const float* gradients, int columns, TileSums& dfloats) const {
    const int64_t* indices = integers_[node.operands[0]];
    if (varies_in_row(node)) {
      for (int column = 0; column < columns; ++column)
        dfloats.add(loaded_element(indices[column], function_.float_count), gradients[column]);
    } else {
      Floats sum{};
      for (int column = 0; column < columns; column += lanes) sum += load<Floats>(gradients + column);
      dfloats.add(loaded_element(indices[0], function_.float_count), sum_of(sum));
    }
  }

  const ScoreFunction& function_;
  int32_t batch_;
  Matrix<float> scores_;  // of the whole tile
  // A row for each node.
  Matrix<float> reals_, gradients_;
  Matrix<int64_t> integers_;
};

}  // namespace regard::cpu::REGARD_ISA
