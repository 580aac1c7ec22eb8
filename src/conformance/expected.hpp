// What a case must give: computed once, for every back end.
#pragma once

#include "conformance/accuracy.hpp"

namespace regard::conformance {

struct Expected {
  std::vector<RowIndex> rows;
  std::vector<double> values;  // of those rows, in order
  Bound bound;
  // Padding, and tokens that see nothing or are never seen: exactly 0, or -inf in lse.
  std::vector<RowIndex> blank_rows;
};

ByField<Expected> expect(const Inputs& inputs);

}  // namespace regard::conformance
