// The subcommands. Each takes its own name and then its options, and returns the exit status.
#pragma once

#include <span>

#include "cli/flags.hpp"
#include "regard/regard.h"

namespace regard::cli {

enum ExitStatus : uint8_t { exit_success = 0, exit_failure = 1, exit_usage = 2 };

int info(std::span<char*> arguments);
int explain(std::span<char*> arguments);
int check(std::span<char*> arguments);
int bench(std::span<char*> arguments);

inline Flag json_flag(bool& json) { return switch_flag("json", "print one JSON object", json); }

const char* name_of_state(regard_state state);
std::string name_of_device(regard_device device);

}  // namespace regard::cli
