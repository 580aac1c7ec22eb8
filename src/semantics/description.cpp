#include "semantics/description.hpp"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "base/error.hpp"

namespace regard {
namespace {

constexpr size_t bytes_of(Kind option) {
  if (option == Kind::flag) return sizeof(bool);
  if (option == Kind::layout || option == Kind::align || option == Kind::precision) return sizeof(int32_t);
  return option == Kind::origin ? sizeof(regard_problem::dropout_origin) : sizeof(int64_t);
}

// `a` is given and valid, so its rank is in range.
[[gnu::noinline]] bool are_alike(const regard_tensor& a, const regard_tensor& b) {
  const auto misalignment = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % REGARD_ALIGNMENT;
  };
  bool alike = a.dtype == b.dtype && a.rank == b.rank && misalignment(a.data) == misalignment(b.data);
  for (int axis = 0; axis < a.rank; ++axis)
    alike &= a.shape[axis] == b.shape[axis] && a.strides[axis] == b.strides[axis];
  return alike;
}

// Each run of a plan compares every row, so the row is a template argument and is looked up at compile time.
template <size_t row>
REGARD_INLINE bool agree_on(const Description& a, const Description& b) {
  static constexpr Argument argument = arguments[row];
  if constexpr (argument.kind == Kind::tensor) {
    const regard_tensor &planned = a.tensor(argument), &given = b.tensor(argument);
    if (planned.dtype != REGARD_ABSENT) return are_alike(planned, given);
    return given.dtype == REGARD_ABSENT && given.rank == 0 && given.data == nullptr;
  } else if constexpr (argument.kind == Kind::text) {
    return a.text(argument) == b.text(argument);
  } else {
    return (argument.flag == Argument::no_flag || a.gives(argument) == b.gives(argument)) &&
           std::memcmp(a.field(argument), b.field(argument), bytes_of(argument.kind)) == 0;
  }
}

template <size_t... rows>
bool agree_on(const Description& a, const Description& b, std::index_sequence<rows...> /*table*/) {
  return (agree_on<rows>(a, b) && ...);
}

// The calls must disagree on some row.
template <size_t... rows>
const Argument& first_disagreement(const Description& a, const Description& b,
                                   std::index_sequence<rows...> /*table*/) {
  const bool agreed[] = {agree_on<rows>(a, b)...};
  return arguments[std::ranges::find(agreed, false) - agreed];
}

}  // namespace

bool Description::is_nonzero(const Argument& option) const {
  return std::ranges::any_of(std::span(field(option), bytes_of(option.kind)),
                             [](std::byte bits) { return bits != std::byte{}; });
}

bool Description::gives(const Argument& argument) const {
  if (argument.kind == Kind::tensor) return tensor(argument).dtype != REGARD_ABSENT;
  if (argument.kind == Kind::text) return !text(argument).empty();
  if (argument.flag == Argument::no_flag) return is_nonzero(argument);
  return reinterpret_cast<const std::byte*>(&problem)[argument.flag] != std::byte{};
}

bool are_alike(const Description& a, const Description& b) {
  return a.operation == b.operation && a.problem.device.type == b.problem.device.type &&
         a.problem.device.index == b.problem.device.index &&
         agree_on(a, b, std::make_index_sequence<std::size(arguments)>());
}

std::string describe_difference(const Description& planned, const Description& given) {
  if (planned.operation != given.operation) return "its operation";
  const regard_device &before = planned.problem.device, &now = given.problem.device;
  if (before.type != now.type || before.index != now.index) return "its device";
  const Argument& argument =
      first_disagreement(planned, given, std::make_index_sequence<std::size(arguments)>());
  if (argument.kind != Kind::tensor) return std::string(argument.name);
  if (!planned.gives(argument) || !given.gives(argument)) return sentence("whether it gives ", argument.name);
  regard_tensor moved = given.tensor(argument);
  moved.data = planned.tensor(argument).data;
  return sentence(
      are_alike(planned.tensor(argument), moved) ? "the alignment of " : "the type, shape or strides of ",
      argument.name);
}

}  // namespace regard
