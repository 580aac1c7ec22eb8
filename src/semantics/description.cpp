#include "semantics/description.hpp"

#include <algorithm>
#include <cstring>
#include <span>

namespace regard {
namespace {

constexpr size_t bytes_of(Kind option) {
  if (option == Kind::flag) return sizeof(bool);
  if (option == Kind::layout || option == Kind::align || option == Kind::precision) return sizeof(int32_t);
  return option == Kind::origin ? sizeof(regard_problem::dropout_origin) : sizeof(int64_t);
}

// `a` is valid, so its rank is in range.
bool are_alike(const regard_tensor& a, const regard_tensor& b) {
  const auto misalignment = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % REGARD_ALIGNMENT;
  };
  if (a.dtype != b.dtype || a.rank != b.rank) return false;
  if (a.dtype == REGARD_ABSENT) return a.data == b.data;
  return misalignment(a.data) == misalignment(b.data) && std::equal(a.shape, a.shape + a.rank, b.shape) &&
         std::equal(a.strides, a.strides + a.rank, b.strides);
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
  const auto agree_on = [&](const Argument& argument) {
    if (argument.kind == Kind::tensor) return are_alike(a.tensor(argument), b.tensor(argument));
    if (argument.kind == Kind::text) return a.text(argument) == b.text(argument);
    return a.gives(argument) == b.gives(argument) &&
           std::memcmp(a.field(argument), b.field(argument), bytes_of(argument.kind)) == 0;
  };
  return a.operation == b.operation && a.problem.device.type == b.problem.device.type &&
         a.problem.device.index == b.problem.device.index && std::ranges::all_of(arguments, agree_on);
}

}  // namespace regard
