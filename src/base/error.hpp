// Failures travel as exceptions up to the C ABI, which turns them into a status and a message.
#pragma once

#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "regard/regard.h"

namespace regard {

class StatusError : public std::runtime_error {
 public:
  StatusError(regard_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  regard_status status() const { return status_; }

 private:
  regard_status status_;
};

// Avoids a stream for text and integers. Making one takes a microsecond, and planning a call builds a message
// for each back end that refuses it.
template <class Part>
void append_part(std::string& text, const Part& part) {
  if constexpr (requires { text += std::string_view(part); } || std::is_same_v<Part, char>) {
    text += part;
  } else if constexpr (std::is_integral_v<Part>) {
    text += std::to_string(part);
  } else {
    text += (std::ostringstream() << part).str();
  }
}

template <class... Parts>
std::string sentence(const Parts&... parts) {
  std::string text;
  (append_part(text, parts), ...);
  return text;
}

template <class Range, class Text = std::identity>
std::string joined(const Range& range, const char* separator, Text text = {}) {
  std::string all;
  for (const auto& item : range) all.append(all.empty() ? "" : separator).append(std::invoke(text, item));
  return all;
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(regard_status status, const Parts&... parts) {
  throw StatusError(status, sentence(parts...));
}

}  // namespace regard
