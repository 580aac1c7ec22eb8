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

inline bool is_given(const regard_tensor& tensor) { return tensor.dtype != REGARD_ABSENT; }

// Refuses a tensor that has data or axes but no dtype, which would otherwise count as not given.
void require_type_or_nothing(std::string_view name, const regard_tensor& tensor);

// Refuses a NULL address, unless the tensor is empty. Its shape must have been validated.
void require_data(std::string_view name, const regard_tensor& tensor);

// Checks which arguments are given, for a call whose layout is valid.
void validate_presence(const Description& given);

// Checks all that concerns the tensors, and fills in the sizes and a view of each tensor.
void validate_tensors(const Description& given, Operands& operands);

// Checks the options that are not tensors, and copies them. It runs after `validate_tensors`.
void validate_options(const Description& given, Problem& problem);

// Parses a score function's text; an empty text has no nodes. `function` says which tensors it may load.
std::vector<ScoreNode> parse_score_function(std::string_view text, const ScoreFunction& function);

// Takes what may differ between the runs of one plan: the addresses, and dropout's seed and offset.
void bind(const Description& given, Operands& operands);

}  // namespace regard
