// A case's score function, and its value and derivatives in float64. It shares no code with the library's.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace regard::conformance {

struct FormulaStep;

class Formula {
 public:
  using Term = int;  // a node's number

  // Each appends a node. The last is the new score.
  Term operator()(std::string_view operation, Term a = 0, Term b = 0, Term c = 0) {
    return append(operation, {a, b, c}, 0);
  }
  Term real(float value) { return append("real", {}, value); }
  Term integer(int value) { return append("integer", {}, value); }

  bool given() const { return !nodes_.empty(); }
  bool can_hide() const;
  const std::string& text() const { return text_; }

 private:
  friend class FormulaEvaluator;

  struct Node {
    const FormulaStep* step;
    std::array<Term, 3> operands;
    double constant;
  };

  Term append(std::string_view operation, std::array<Term, 3> operands, double constant);

  std::vector<Node> nodes_;
  std::string text_;
};

// Integers are held as doubles, so they must stay below 2^53.
class FormulaEvaluator {
 public:
  struct Place {
    int64_t batch, head, query, key;
  };

  struct Load {
    int64_t element;
    double derivative;
  };

  struct Result {
    double value = 0, slope = 0;
    std::vector<Load> loads;  // from score_floats
  };

  // How far a float32 evaluation may stray, in its value and in any of its derivatives.
  struct Errors {
    double value = 0, derivative = 0;
  };

  FormulaEvaluator(const Formula& formula, std::span<const float> floats, std::span<const int64_t> integers);

  // Valid until the next call.
  const Result& at(double score, const Place& place);
  Errors errors_at(double score, double score_error, const Place& place);

 private:
  void forward(double score, const Place& place);
  void backward();

  const std::vector<Formula::Node>& nodes_;
  std::span<const float> floats_;
  std::span<const int64_t> integers_;
  std::vector<double> values_, adjoints_;
  Result result_, centre_;
};

}  // namespace regard::conformance
