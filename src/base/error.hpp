// Failures travel as exceptions up to the C ABI, which turns them into a status and a message.
#pragma once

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

template <class... Parts>
std::string sentence(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(regard_status status, const Parts&... parts) {
  throw StatusError(status, sentence(parts...));
}

}  // namespace regard
