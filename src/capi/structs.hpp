// Structs that grow, between a library and a caller that were built against different releases.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string_view>

#include "base/error.hpp"

namespace regard::capi {

// A struct's size in its first release. One that has grown has a specialisation.
template <class T>
inline constexpr size_t first_size = sizeof(T);
template <>
inline constexpr size_t first_size<regard_problem> = offsetof(regard_problem, partial_keys);
template <>
inline constexpr size_t first_size<regard_outputs> = offsetof(regard_outputs, max_scores);
template <>
inline constexpr size_t first_size<regard_gradients> = offsetof(regard_gradients, drelative_bias);
template <>
inline constexpr size_t first_size<regard_plan> = offsetof(regard_plan, copies);
template <>
inline constexpr size_t first_size<regard_execution> = offsetof(regard_execution, reuses_work_list);

// Beyond this, `struct_size` was most likely never set.
inline constexpr size_t largest_size = 1 << 14;

template <class T>
size_t checked_size(const char* name, const T* given) {
  if (given == nullptr) fail(REGARD_INVALID_VALUE, name, " is NULL, but this call needs it");
  if (given->struct_size < first_size<T> || given->struct_size > largest_size) {
    fail(REGARD_INVALID_VALUE, name, "->struct_size is ", given->struct_size,
         ", but must be the struct's size, ", sizeof(T), " in this release");
  }
  return given->struct_size;
}

// Fields that an older caller lacks are zero. Those that only a newer caller has must be zero.
template <class T>
T read_struct(const char* name, const T* given) {
  const size_t size = checked_size(name, given);
  const size_t shared = std::min(size, sizeof(T));
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + shared, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    fail(REGARD_UNSUPPORTED, name, " sets a field that is newer than this library, which is ",
         regard_version());
  }
  T copy{};
  std::memcpy(&copy, given, shared);
  return copy;
}

// An older caller gets the fields that it knows, and a newer one gets zero in those that only it knows.
template <class T>
void write_struct(const char* name, T* target, T value) {
  value.struct_size = checked_size(name, target);
  std::memset(target, 0, value.struct_size);
  std::memcpy(target, &value, std::min(value.struct_size, sizeof(T)));
}

// Cuts the text where it does not fit.
template <size_t capacity>
void write_text(char (&field)[capacity], std::string_view text) {
  field[text.copy(field, capacity - 1)] = '\0';
}

}  // namespace regard::capi
