// Long options over getopt_long, so that the command needs nothing but a compiler.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace regard::cli {

struct UsageError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Flag {
  const char* name;
  const char* value;  // what help calls its value; null if it takes none
  const char* help;
  std::function<void(const std::string&)> set;
};

Flag switch_flag(const char* name, const char* help, bool& target);

// Each throws a UsageError that says what is allowed.
int64_t parse_integer(const std::string& text, int64_t low, int64_t high);
double parse_real(const std::string& text);
size_t parse_choice(const std::string& text, const std::vector<std::string>& choices);

// `arguments` begins with the command's name. Returns false if it printed help, and nothing more is to be
// done.
bool parse_flags(std::span<char*> arguments, const char* summary, std::vector<Flag> flags);

}  // namespace regard::cli
