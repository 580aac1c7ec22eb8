// Environment variables, read anew on each call.
#pragma once

#include <cstdlib>
#include <string_view>

namespace regard {

inline std::string_view environment_text(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library never sets any
  return value != nullptr ? value : "";
}

inline bool environment_flag(const char* name) {
  const std::string_view value = environment_text(name);
  return !value.empty() && value != "0";
}

}  // namespace regard
