// From the C structs to the normal form. Bad input throws; good input allocates nothing and reads no tensor.
#pragma once

#include "regard/regard.h"
#include "semantics/problem.hpp"

namespace regard {

// A call that is only planned for needs no data.
enum class Purpose : uint8_t { run, plan };

regard_device validate_device(regard_device device);
Problem validate_problem(const regard_problem& given, Purpose purpose);

// A problem as the caller gave it, and what `validate_problem` made of it.
struct ValidProblem {
  const regard_problem& given;
  const Problem& problem;
  Purpose purpose;
};

Outputs validate_written_outputs(const ValidProblem& valid, const regard_outputs& outputs);  // for forward
Outputs validate_saved_outputs(const ValidProblem& valid, const regard_outputs& outputs);    // for backward
Gradients validate_gradients(const ValidProblem& valid, const regard_gradients& given);

}  // namespace regard
