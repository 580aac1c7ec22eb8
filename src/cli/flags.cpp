#include "cli/flags.hpp"

#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "base/error.hpp"

namespace regard::cli {
namespace {

void print_help(const char* command, const char* summary, const std::vector<Flag>& flags) {
  std::printf("usage: regard %s [options]\n\n%s\n\n", command, summary);
  for (const Flag& flag : flags) {
    std::printf("  --%-22s %s\n", sentence(flag.name, ' ', flag.value != nullptr ? flag.value : "").c_str(),
                flag.help);
  }
}

void apply(const Flag& flag, const char* value) {
  try {
    flag.set(value != nullptr ? value : "");
  } catch (const UsageError& error) {
    throw UsageError(sentence("--", flag.name, ' ', error.what()));
  }
}

}  // namespace

Flag switch_flag(const char* name, const char* help, bool& target) {
  return {name, nullptr, help, [&target](const std::string&) { target = true; }};
}

int64_t parse_integer(const std::string& text, int64_t low, int64_t high) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || *end != '\0' || value < low || value > high) {
    throw UsageError(sentence("is '", text, "', but must be a whole number from ", low, " to ", high));
  }
  return value;
}

double parse_real(const std::string& text) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0') throw UsageError(sentence("is '", text, "', but must be a number"));
  return value;
}

size_t parse_choice(const std::string& text, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, text);
  if (found != choices.end()) return found - choices.begin();
  std::string allowed;
  for (const std::string& choice : choices) allowed += ' ' + choice;
  throw UsageError(sentence("is '", text, "', but must be one of:", allowed));
}

bool parse_flags(std::span<char*> arguments, const char* summary, std::vector<Flag> flags) {
  constexpr int first_code = 256;  // past every character
  bool help = false;
  flags.push_back(switch_flag("help", "print this text", help));
  std::vector<option> options;
  options.reserve(flags.size() + 1);
  for (const Flag& flag : flags) {
    options.push_back({flag.name, flag.value != nullptr ? required_argument : no_argument, nullptr,
                       first_code + static_cast<int>(options.size())});
  }
  options.push_back({});

  const auto count = static_cast<int>(arguments.size());
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started
  const auto next = [&] { return getopt_long(count, arguments.data(), "+:h", options.data(), nullptr); };
  for (int code = next(), at = 1; code != -1; at = optind, code = next()) {
    if (code == ':') throw UsageError(sentence(arguments[at], " needs a value"));
    if (code == '?') throw UsageError(sentence("unknown option '", arguments[at], "'"));
    apply(code == 'h' ? flags.back() : flags[code - first_code], optarg);
  }
  if (optind < count) throw UsageError(sentence("unexpected argument '", arguments[optind], "'"));
  if (help) print_help(arguments[0], summary, flags);
  return !help;
}

}  // namespace regard::cli
