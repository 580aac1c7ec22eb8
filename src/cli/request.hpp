// The call that `explain` and `bench` are asked about.
#pragma once

#include "cli/flags.hpp"
#include "conformance/plan.hpp"

namespace regard::cli {

struct Request {
  conformance::Case spec;
  conformance::Setting setting;
  regard_device device{};
  bool json = false;
};

// Returns nothing if it printed help. Sizes that are not given get defaults that suit the device.
std::optional<Request> parse_request(std::span<char*> arguments, const char* summary);

std::vector<conformance::Pass> passes_of(const Request& request);
const char* name_of(conformance::Pass pass);
// The device, sizes and options in one line.
std::string name_of(const Request& request);

}  // namespace regard::cli
