// The one place that names the back ends.
#pragma once

#include <span>
#include <string_view>

#include "backends/backend.hpp"

namespace regard {

// A back end on one type of device.
struct Implementation {
  regard_device_type device_type = REGARD_DEVICE_CPU;
  const char* build_switch = "";
  const Backend* backend = nullptr;  // null where it is not built
};

struct NamedBackend {
  std::string_view name;
  std::span<const Implementation> implementations;
  bool only_when_named = false;
};

// In order of preference.
std::span<const NamedBackend> backend_table();

}  // namespace regard
