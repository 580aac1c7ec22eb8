#include "conformance/formula.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numbers>

#include "base/error.hpp"
#include "conformance/precision.hpp"

namespace regard::conformance {

struct FormulaStep {
  // Only `arithmetic` steps have the functions below. A partial derivative that is always 0 is null.
  enum Kind : uint8_t {
    arithmetic,
    score,
    batch,
    head,
    query,
    key,
    constant,
    load_float,
    load_integer,
    select
  };
  using Function = double (*)(double a, double b);

  std::string_view name;
  int operands;
  Kind kind;
  Function value, by_a, by_b;
};

namespace {

int64_t whole(double value) { return static_cast<int64_t>(value); }
double share_of_greater(double a, double b) { return a == b ? 0.5 : a > b ? 1 : 0; }

// clang-format off
#define OF(expression) []([[maybe_unused]] double a, [[maybe_unused]] double b) { return static_cast<double>(expression); }
constexpr FormulaStep formula_steps[] = {
    {"score", 0, FormulaStep::score},
    {"batch", 0, FormulaStep::batch},
    {"head", 0, FormulaStep::head},
    {"query", 0, FormulaStep::query},
    {"key", 0, FormulaStep::key},
    {"real", 0, FormulaStep::constant},
    {"integer", 0, FormulaStep::constant},
    {"load_float", 1, FormulaStep::load_float},
    {"load_integer", 1, FormulaStep::load_integer},
    {"select", 3, FormulaStep::select},
    {"to_real",      1, {}, OF(a)},
    {"to_integer",   1, {}, OF(std::trunc(a))},
    {"add",          2, {}, OF(a + b), OF(1), OF(1)},
    {"subtract",     2, {}, OF(a - b), OF(1), OF(-1)},
    {"multiply",     2, {}, OF(a * b), OF(b), OF(a)},
    {"floor_divide", 2, {}, OF(b == 0 ? 0 : std::floor(a / b))},
    {"remainder",    2, {}, OF(b == 0 ? 0 : a - b * std::floor(a / b)), OF(1), OF(b == 0 ? 0 : -std::floor(a / b))},
    {"minimum",      2, {}, OF(std::min(a, b)), OF(share_of_greater(b, a)), OF(share_of_greater(a, b))},
    {"maximum",      2, {}, OF(std::max(a, b)), OF(share_of_greater(a, b)), OF(share_of_greater(b, a))},
    {"absolute",     1, {}, OF(std::abs(a)), OF(2 * share_of_greater(a, 0) - 1)},
    {"less",         2, {}, OF(a < b)},
    {"less_equal",   2, {}, OF(a <= b)},
    {"equal",        2, {}, OF(a == b)},
    {"bit_and",      2, {}, OF(whole(a) & whole(b))},
    {"bit_or",       2, {}, OF(whole(a) | whole(b))},
    {"bit_xor",      2, {}, OF(whole(a) ^ whole(b))},
    {"divide",       2, {}, OF(a / b), OF(1 / b), OF(-a / (b * b))},
    {"power",        2, {}, OF(std::pow(a, b)), OF(b * std::pow(a, b - 1)), OF(std::pow(a, b) * std::log(a))},
    {"exp",          1, {}, OF(std::exp(a)), OF(std::exp(a))},
    {"log",          1, {}, OF(std::log(a)), OF(1 / a)},
    {"sqrt",         1, {}, OF(std::sqrt(a)), OF(0.5 / std::sqrt(a))},
    {"tanh",         1, {}, OF(std::tanh(a)), OF(1 / square(std::cosh(a)))},
    {"sin",          1, {}, OF(std::sin(a)), OF(std::cos(a))},
    {"cos",          1, {}, OF(std::cos(a)), OF(-std::sin(a))},
    {"erf",          1, {}, OF(std::erf(a)), OF(2 * std::numbers::inv_sqrtpi * std::exp(-a * a))},
    {"floor",        1, {}, OF(std::floor(a))},
    {"detach",       1, {}, OF(a)}};
#undef OF
// clang-format on

int64_t element_at(double index, size_t count) {
  return std::clamp<int64_t>(whole(index), 0, static_cast<int64_t>(count) - 1);
}

}  // namespace

Formula::Term Formula::append(std::string_view operation, std::array<Term, 3> operands, double constant) {
  const auto* step = std::ranges::find(formula_steps, operation, &FormulaStep::name);
  if (step == std::end(formula_steps)) fail(REGARD_INTERNAL_ERROR, "a formula has no operation ", operation);
  text_ += sentence(given() ? "; " : "", operation);
  for (int n = 0; n < step->operands; ++n) text_ += sentence(' ', operands[n]);
  if (step->kind == FormulaStep::constant) {
    char digits[64] = " ";
    text_.append(digits, std::to_chars(digits + 1, std::end(digits), constant, std::chars_format::fixed).ptr);
  }
  nodes_.push_back({step, operands, constant});
  return static_cast<Term>(nodes_.size()) - 1;
}

bool Formula::can_hide() const {
  return std::ranges::any_of(nodes_, [](const Node& node) { return node.constant == -infinity; });
}

FormulaEvaluator::FormulaEvaluator(const Formula& formula, std::span<const float> floats,
                                   std::span<const int64_t> integers)
    : nodes_(formula.nodes_),
      floats_(floats),
      integers_(integers),
      values_(nodes_.size()),
      adjoints_(nodes_.size()) {}

void FormulaEvaluator::forward(double score, const Place& place) {
  const std::array indices{place.batch, place.head, place.query, place.key};
  const auto value_of = [&](const Formula::Node& node) -> double {
    const double a = values_[node.operands[0]];
    switch (node.step->kind) {
      case FormulaStep::arithmetic:
        return node.step->value(a, values_[node.operands[1]]);
      case FormulaStep::score:
        return score;
      case FormulaStep::constant:
        return node.constant;
      case FormulaStep::load_float:
        return floats_[element_at(a, floats_.size())];
      case FormulaStep::load_integer:
        return static_cast<double>(integers_[element_at(a, integers_.size())]);
      case FormulaStep::select:
        return values_[node.operands[a != 0 ? 1 : 2]];
      default:
        return static_cast<double>(indices[node.step->kind - FormulaStep::batch]);
    }
  };
  for (size_t n = 0; n < nodes_.size(); ++n) values_[n] = value_of(nodes_[n]);
  result_.value = values_.back();
}

void FormulaEvaluator::backward() {
  std::ranges::fill(adjoints_, 0);
  adjoints_.back() = 1;
  result_.slope = 0;
  result_.loads.clear();
  for (size_t n = nodes_.size(); n-- > 0;) {
    const auto& [step, operands, constant] = nodes_[n];
    const double a = values_[operands[0]];
    const double b = values_[operands[1]];
    const double adjoint = adjoints_[n];
    if (step->kind == FormulaStep::load_float)
      result_.loads.push_back({element_at(a, floats_.size()), adjoint});
    if (adjoint == 0) continue;
    if (step->kind == FormulaStep::score) result_.slope += adjoint;
    if (step->kind == FormulaStep::select) adjoints_[operands[a != 0 ? 1 : 2]] += adjoint;
    if (step->by_a != nullptr) adjoints_[operands[0]] += adjoint * step->by_a(a, b);
    if (step->by_b != nullptr) adjoints_[operands[1]] += adjoint * step->by_b(a, b);
  }
}

const FormulaEvaluator::Result& FormulaEvaluator::at(double score, const Place& place) {
  forward(score, place);
  backward();
  return result_;
}

// Each node's own rounding reaches the value through its adjoint. The score's error is tried on both sides,
// and not taken from the slope, since it may cross a kink.
FormulaEvaluator::Errors FormulaEvaluator::errors_at(double score, double score_error, const Place& place) {
  constexpr double deviations = 4;
  centre_ = at(score, place);
  Errors rounding;
  for (size_t n = 0; n < nodes_.size(); ++n) {
    if (adjoints_[n] == 0 || nodes_[n].step->kind != FormulaStep::arithmetic) continue;
    rounding.value += square(adjoints_[n] * values_[n]);
    rounding.derivative += square(adjoints_[n]);
  }
  Errors moved;
  for (const double side : {-deviations, deviations}) {
    const Result& near = at(score + side * score_error, place);
    moved.value = std::max(moved.value, std::abs(near.value - centre_.value) / deviations);
    moved.derivative = std::max(moved.derivative, std::abs(near.slope - centre_.slope));
    for (size_t n = 0; n < near.loads.size(); ++n)
      moved.derivative =
          std::max(moved.derivative, std::abs(near.loads[n].derivative - centre_.loads[n].derivative));
  }
  return {moved.value + approximation * std::sqrt(rounding.value),
          moved.derivative + approximation * std::sqrt(rounding.derivative)};
}

}  // namespace regard::conformance
