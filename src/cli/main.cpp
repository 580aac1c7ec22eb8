#include <array>
#include <cstdio>
#include <string_view>

#include "base/error.hpp"
#include "cli/commands.hpp"

namespace regard::cli {
namespace {

struct Command {
  const char* name;
  int (*run)(std::span<char*>);
  const char* summary;
};

constexpr std::array commands{
    Command{"info", info, "list the back ends, and whether each can run here"},
    Command{"explain", explain, "say which kernel a call would run, and why not the others"},
    Command{"check", check, "run the conformance cases on this machine"},
    Command{"bench", bench, "check one call, and time its forward and backward passes"}};

void print_usage(std::FILE* to) {
  std::fputs("usage: regard COMMAND [options]\n\n", to);
  for (const Command& command : commands) std::fprintf(to, "  %-9s %s\n", command.name, command.summary);
  std::fputs("\nEach command takes --help and --json. `regard --version` prints the version.\n", to);
}

int run(std::span<char*> arguments) {
  if (arguments.empty()) {
    print_usage(stderr);
    return exit_usage;
  }
  const std::string_view name = arguments[0];
  for (const Command& command : commands) {
    if (name == command.name) return command.run(arguments);
  }
  if (name == "--help" || name == "-h") {
    print_usage(stdout);
  } else if (name == "--version") {
    std::puts(regard_version());
  } else {
    throw UsageError(sentence("unknown command '", name, "'"));
  }
  return exit_success;
}

}  // namespace
}  // namespace regard::cli

int main(int count, char** arguments) {
  using namespace regard::cli;
  try {
    const int status = run(std::span(arguments, count).subspan(1));
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      throw std::runtime_error("cannot write its output");
    return status;
  } catch (const UsageError& error) {
    std::fprintf(stderr, "regard: %s (see --help)\n", error.what());
    return exit_usage;
  } catch (const regard::StatusError& error) {
    std::fprintf(stderr, "regard: %s\n", error.what());
    return error.status() == REGARD_INVALID_VALUE || error.status() == REGARD_INVALID_TYPE ? exit_usage
                                                                                           : exit_failure;
  } catch (const std::bad_alloc&) {
    std::fputs("regard: out of memory\n", stderr);
    return exit_failure;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "regard: %s\n", error.what());
    return exit_failure;
  }
}
