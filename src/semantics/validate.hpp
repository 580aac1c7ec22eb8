// From the C structs to the normal form. Bad input throws. No tensor's data is read.
#pragma once

#include <vector>

#include "base/error.hpp"
#include "semantics/description.hpp"
#include "semantics/score_function.hpp"

namespace regard {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(REGARD_INVALID_VALUE, parts...);
}

regard_device validate_device(regard_device device);
void validate_layout(regard_layout layout);

// For a tensor whose shape is valid.
void require_data(std::string_view name, const regard_tensor& tensor);

// The sizes, and a view of each tensor.
void validate_tensors(const Description& given, Operands& operands);

// All else, for a problem that has those.
void validate_options(const Description& given, Problem& problem);

// The nodes of a score function's text, for a function that has its tensors. An empty text has none.
std::vector<ScoreNode> parse_score_function(std::string_view text, const ScoreFunction& function);

// Takes what may differ between the runs of one plan: the addresses, and dropout's seed and offset.
void bind(const Description& given, Operands& operands);

}  // namespace regard
