// Results against what is expected of them, and against each other.
#pragma once

#include "conformance/expected.hpp"

namespace regard::conformance {

struct Comparison {
  std::string complaint;   // empty if the result is right
  double error_ratio = 0;  // the largest error, as a fraction of its bound
};

Comparison compare(const Case& spec, Field field, const Expected& expected, const Tensor& result);

// Returns a complaint, which is empty if the tensors hold the same bits. They must be laid out alike.
std::string compare_bits(Field field, const Tensor& first, const Tensor& second);

// The range that several right answers span, element by element.
class Spread {
 public:
  // Returns the widest range so far, as a fraction of twice the bound.
  double add(const Expected& expected, const Tensor& result);

 private:
  std::vector<float> lowest_, highest_;
};

}  // namespace regard::conformance
