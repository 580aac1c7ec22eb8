// A call as its caller gave it, in this release's structs, with its fields reached through the table.
#pragma once

#include "semantics/arguments.hpp"

namespace regard {

enum class Operation : uint8_t { forward = REGARD_FORWARD, backward = REGARD_BACKWARD };

constexpr const char* name_of(Operation operation) {
  return operation == Operation::forward ? "forward" : "backward";
}

constexpr bool is_written(const Argument& argument, Operation operation) {
  if (operation == Operation::forward) return argument.holder == Holder::outputs;
  return argument.holder == Holder::gradients && primal_of(argument).holder == Holder::problem;
}

struct Description {
  Operation operation = Operation::forward;
  regard_problem problem{};
  regard_outputs outputs{};
  regard_gradients gradients{};

  const std::byte* field(const Argument& argument) const {
    const void* holders[] = {&problem, &outputs, &gradients};
    return static_cast<const std::byte*>(holders[static_cast<int>(argument.holder)]) + argument.field;
  }

  const regard_tensor& tensor(const Argument& argument) const {
    return *reinterpret_cast<const regard_tensor*>(field(argument));
  }

  // Whether any bit of an option's value is set.
  bool is_nonzero(const Argument& option) const;
  bool gives(const Argument& argument) const;
};

// Whether they differ at most in dropout's seed and offset, and in addresses that are aligned alike.
// The name of the back end, which neither owns, is not compared.
bool are_alike(const Description& a, const Description& b);

}  // namespace regard
