// The corners of a score function's arithmetic, which the conformance cases keep away from.
#include <gtest/gtest.h>

#include "semantics/score_evaluation.hpp"
#include "semantics/validate.hpp"

namespace regard {
namespace {

struct Evaluated {
  float value, slope;
  std::vector<std::pair<int32_t, float>> loads;

  bool operator==(const Evaluated&) const = default;
};

template <class Nodes>
Evaluated evaluate(const ScoreFunction& function, Nodes nodes, float score) {
  ScoreEvaluation<StandardMath<float>, Nodes> evaluation(function, nodes);
  Evaluated result{evaluation.forward(score, {.batch = 1, .head = 2, .query = 3, .key = 4})};
  result.slope = evaluation.backward(
      1, [&](int32_t element, float gradient) { result.loads.emplace_back(element, gradient); });
  EXPECT_EQ(bits_as<uint32_t>(evaluation.backward(1)), bits_as<uint32_t>(result.slope));
  return result;
}

ScoreFunction with_floats(int32_t count) {
  static float floats[] = {10, 20, 30};
  return {.float_count = count, .floats = {.data = floats, .row_stride = 1, .dtype = DType::float32}};
}

Evaluated evaluate(const std::string& text, float score = 0, int32_t floats = 3) {
  const ScoreFunction function = with_floats(floats);
  const std::vector<ScoreNode> nodes = parse_score_function(text, function);
  return evaluate(function, ListedNodes{nodes.data(), static_cast<int32_t>(nodes.size())}, score);
}

float on_integers(const char* operation, int64_t a, int64_t b) {
  return evaluate(sentence("integer ", a, "; integer ", b, "; ", operation, " 0 1; to_real 2")).value;
}

TEST(ScoreFunction, DividesAsPythonDoesAndNeverTraps) {
  EXPECT_EQ(on_integers("floor_divide", -7, 2), -4);
  EXPECT_EQ(on_integers("remainder", -7, 2), 1);
  EXPECT_EQ(on_integers("remainder", 7, -2), -1);
  EXPECT_EQ(on_integers("floor_divide", 7, 0), 0);
  EXPECT_EQ(on_integers("remainder", 7, 0), 0);
  EXPECT_EQ(on_integers("floor_divide", INT64_MIN, -1), -0x1p63F);
  EXPECT_EQ(on_integers("remainder", INT64_MIN, -1), 0);
  EXPECT_EQ(on_integers("add", INT64_MAX, 1), -0x1p63F);
  // 0.1F is a little more than a tenth, though the quotient rounds to 10.
  EXPECT_EQ(evaluate("real 1; real 0.1; floor_divide 0 1").value, 9);
}

TEST(ScoreFunction, SaturatesOnTheWayToAnInteger) {
  const char* text = "score; to_integer 0; to_real 1";
  EXPECT_EQ(evaluate(text, -2.7F).value, -2);
  EXPECT_EQ(evaluate(text, infinity).value, 0x1p63F);
  EXPECT_EQ(evaluate(text, -1e30F).value, -0x1p63F);
  EXPECT_EQ(evaluate(text, NAN).value, 0);
}

TEST(ScoreFunction, ClampsALoad) {
  EXPECT_EQ(evaluate("key; load_float 0"), (Evaluated{30, 0, {{2, 1}}}));
  EXPECT_EQ(evaluate("integer -9000000000; load_float 0"), (Evaluated{10, 0, {{0, 1}}}));
  EXPECT_EQ(evaluate("key; load_float 0", 0, 0), (Evaluated{0, 0}));
}

TEST(ScoreFunction, HasPyTorchsDerivativesAtKinks) {
  EXPECT_EQ(evaluate("score; real 0; maximum 0 1").slope, 0.5);
  EXPECT_EQ(evaluate("score; absolute 0").slope, 0);
  EXPECT_EQ(evaluate("score; real 0; power 0 1"), (Evaluated{1, 0}));
  EXPECT_EQ(evaluate("score; real 2; power 0 1", -3), (Evaluated{9, -6}));
  EXPECT_TRUE(std::isnan(evaluate("score; real 0; maximum 1 0", NAN).value));
}

TEST(ScoreFunction, GetsNoNanFromTheSideThatASelectPassesOver) {
  EXPECT_EQ(evaluate("score; real 0; less 1 0; sqrt 0; select 2 3 0", -1), (Evaluated{-1, 1}));
}

struct Gate {
  static constexpr ScoreNode nodes[] = {
      {.op = ScoreOp::score, .derivatives = ScoreNode::by_score},
      {.op = ScoreOp::batch, .is_real = false},
      {.op = ScoreOp::load_float, .operands = {1}, .derivatives = ScoreNode::by_floats},
      {.op = ScoreOp::multiply,
       .operands = {0, 2},
       .derivatives = ScoreNode::by_score | ScoreNode::by_floats}};
};

TEST(ScoreFunction, IsTheSameCompiledAsListed) {
  const Evaluated expected{60, 20, {{1, 3}}};
  EXPECT_EQ(evaluate(with_floats(3), CompiledNodes<Gate>{}, 3), expected);
  EXPECT_EQ(evaluate("score; batch; load_float 1; multiply 0 2", 3), expected);
}

}  // namespace
}  // namespace regard
