// Applies the call's score function to a fragment of scores, in a kernel that is compiled for that function.
//
// Subexpressions that depend only on the row are computed once for each of a lane's two rows. Those that
// depend only on the column are divided among the eight lanes that hold the same columns, and passed by
// shuffles.
#pragma once

#include "arch/cuda/arch.cuh"
#include "backends/gpu/score_function.hpp"
#include "backends/hopper/step.cuh"

namespace regard::hopper {

template <Tiling T, class Source = gpu::CompiledFunction>
class TileFunction {
 public:
  using Tile = Fragment<T.columns>;

  // Computes the rows' subexpressions, which serve every step with this head and these own tokens.
  REGARD_SM90 TileFunction(const Params& params, const Step& step, Consumer consumer)
      : params_(params), rows_{evaluation_of(params), evaluation_of(params)} {
    unrolled<2>([&](int half) {
      const int32_t own = step.own.begin + consumer.row(half);
      rows_[half].update(of_head | of_row, 0, {step.batch, step.head, own, own});
    });
  }

  // Computes the columns' subexpressions. They need no scores, so this overlaps the product q·k.
  REGARD_SM90 void begin_step(const Step& step) {
    first_column_ = step.other.begin + lane_column();
    unrolled<own_columns>([&](int n) {
      const int32_t other = first_column_ + n / 2 * 64 + lane_row(0) * 8 + n % 2;
      Evaluation column = rows_[0];
      column.update(of_column, 0, {.query = other, .key = other});
      each_passed_node([&](int32_t number, const ScoreNode&) { columns_[n][number] = column.value(number); });
    });
  }

  REGARD_SM90 void apply(Tile& scores) {
    by_columns([&](int i) { scores[i] = evaluate(scores[i], i); });
  }

  // For backward: also multiplies `dp` by the function's derivative. `dp` must be 0 where a key is hidden.
  // weight(score, i) gives the softmax weight, which the gradients of captured floats need.
  template <class Weight>
  REGARD_SM90 void apply(Tile& scores, Tile& dp, Weight weight) {
    gpu::FloatGradients<cuda::Arch, Nodes, T.owns_queries() ? Role::query : Role::key, 2> floats(
        params_.term_gradients, {}, static_cast<int32_t>(blockIdx.x));
    by_columns([&](int i) {
      const Evaluation& row = rows_[half_of(i)];
      scores[i] = evaluate(scores[i], i);
      if (scores[i] == -infinity) dp[i] = 0;
      if constexpr (T.function == Function::learned) {
        row.backward(dp[i] == 0 ? 0 : weight(scores[i], i) * dp[i], floats.adder(half_of(i)));
        if (half_of(i) == 1) floats.end_column();
      }
      dp[i] = row.backward(dp[i]);
    });
    if constexpr (T.function == Function::learned) floats.end_tile();
  }

 private:
  using Nodes = CompiledNodes<Source>;
  using Evaluation = ScoreEvaluation<gpu::FunctionMath<cuda::Arch>, Nodes>;
  using Value = typename Evaluation::Value;

  static constexpr NodeSet of_head = nodes_depending_on(0);
  static constexpr NodeSet of_row =
      nodes_depending_on(T.owns_queries() ? ScoreNode::on_query : ScoreNode::on_key);
  static constexpr NodeSet of_column =
      nodes_depending_on(T.owns_queries() ? ScoreNode::on_key : ScoreNode::on_query);
  static constexpr NodeSet of_score = ~(of_head | of_row | of_column);
  static constexpr int own_columns = 2 * ceil_div(T.columns, 64);

  REGARD_SM90 static Evaluation evaluation_of(const Params& params) {
    return Evaluation(gpu::with_known_type<Source>(params.problem.score_function));
  }

  // Whether this node depends only on the column, and the work on each score or its derivative reads it.
  REGARD_SM90 static constexpr bool is_passed(int32_t number) {
    const auto is_swept = [](const ScoreNode& node) {
      return T.function == Function::learned && node.derivatives != 0;
    };
    if (!of_column.has(Source::nodes[number])) return false;
    for (const ScoreNode& user : Source::nodes) {
      for (int n = 0; n < operand_count(user.op); ++n) {
        if (user.operands[n] == number && (of_score.has(user) || is_swept(user))) return true;
      }
    }
    return number == Nodes::size - 1;
  }

  template <int32_t number = 0, class Visit>
  REGARD_SM90 static void each_passed_node(Visit visit) {
    if constexpr (is_passed(number)) {
      constexpr ScoreNode node = Source::nodes[number];
      visit(number, node);
    }
    if constexpr (number + 1 < Nodes::size) each_passed_node<number + 1>(visit);
  }

  // Calls body(i) for each of the lane's scores, after shuffling in the values of its column.
  template <class Body>
  REGARD_SM90 void by_columns(Body body) {
    unrolled<Tile::size / 2>([&](int column) {
      const int i = column / 2 * 4 + column % 2;
      each_passed_node([&](int32_t number, const ScoreNode& node) {
        const Value& offered = columns_[column / 16 * 2 + column % 2][number];
        const int lane = column / 2 % 8 * 4 + sm90::lane() % 4;
        Value value{};
        if (operand_count(node.op) == 0) {
          value.integer = first_column_ + column_of(i);
        } else if (node.is_real) {
          value.real = __shfl_sync(~0U, offered.real, lane);
        } else {
          value.integer = __shfl_sync(~0U, offered.integer, lane);
        }
        rows_[0].value(number) = rows_[1].value(number) = value;
      });
      body(i);
      body(i + 2);
    });
  }

  REGARD_SM90 float evaluate(float product, int i) {
    return rows_[half_of(i)].forward(__fmul_rn(product, params_.problem.scale), {}, of_score);
  }

  const Params& params_;
  Evaluation rows_[2];
  Value columns_[own_columns][Nodes::size];  // for the columns that this lane computes
  int32_t first_column_ = 0;                 // the token in the lane's first column of scores
};

// Stands in for `TileFunction` in a kernel that has no score function.
struct NoFunction {
  REGARD_SM90 NoFunction(const Params& /*params*/, const Step& /*step*/, Consumer /*consumer*/) {}
  REGARD_SM90 void begin_step(const Step& /*step*/) {}
};

template <Tiling T>
using FunctionOf = std::conditional_t<T.has_function(), TileFunction<T>, NoFunction>;

}  // namespace regard::hopper
