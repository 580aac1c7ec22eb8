// A call as its caller gave it, in this release's structs, with its fields reached through the table.
#pragma once

#include <string>

#include "semantics/arguments.hpp"

namespace regard {

enum class Operation : uint8_t {
  forward = REGARD_FORWARD,
  backward = REGARD_BACKWARD,
  tangent = REGARD_TANGENT,
  second = REGARD_SECOND,
};

// The names that Python uses for regard.h's constants, indexed by value. Operations alone count from 1.
inline constexpr std::string_view operation_names[] = {"forward", "backward", "tangent", "second"};
inline constexpr std::string_view device_type_names[] = {"cpu", "cuda", "hip"};
inline constexpr std::string_view layout_names[] = {"bshd", "bhsd", "sbhd", "thd"};
inline constexpr std::string_view align_names[] = {"", "top_left", "bottom_right"};
inline constexpr std::string_view precision_names[] = {"", "8bit"};

constexpr std::string_view name_of(Operation operation) {
  return operation_names[static_cast<int>(operation) - REGARD_FORWARD];
}

constexpr bool has_gradients(Operation operation) {
  return operation == Operation::backward || operation == Operation::second;
}

constexpr bool has_tangents(Operation operation) {
  return operation == Operation::tangent || operation == Operation::second;
}

constexpr bool is_written(const Argument& argument, Operation operation) {
  if (operation == Operation::forward) return argument.holder == Holder::outputs;
  if (operation == Operation::tangent)
    return argument.holder != Holder::gradients && primal_of(argument).holder == Holder::outputs;
  return argument.holder == Holder::gradients && primal_of(argument).holder == Holder::problem;
}

struct Description {
  Operation operation = Operation::forward;
  regard_problem problem{};
  regard_outputs outputs{};
  regard_gradients gradients{};
  regard_tangents tangents{};

  const std::byte* field(const Argument& argument) const {
    const void* holders[] = {&problem, &outputs, &gradients, &tangents};
    return static_cast<const std::byte*>(holders[static_cast<int>(argument.holder)]) + argument.field;
  }

  const regard_tensor& tensor(const Argument& argument) const {
    return *reinterpret_cast<const regard_tensor*>(field(argument));
  }

  std::string_view text(const Argument& argument) const {
    const char* text = *reinterpret_cast<const char* const*>(field(argument));
    return text != nullptr ? text : "";
  }

  // Whether any bit of an option's value is set.
  bool is_nonzero(const Argument& option) const;
  bool gives(const Argument& argument) const;
};

// Whether one plan serves both calls: they differ at most in dropout's seed and offset, and in addresses that
// are aligned alike.
bool are_alike(const Description& a, const Description& b);

// For an error message: the first thing by which two calls are not alike.
std::string describe_difference(const Description& planned, const Description& given);

}  // namespace regard
