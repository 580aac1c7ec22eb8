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

// The fastest first.
std::span<const NamedBackend> backend_table();

// How to read a type of device's memory, for REGARD_CHECK.
struct Readback {
  bool (*is_capturing)(int device_index, void* stream) = nullptr;
  // Waits for the stream.
  void (*copy)(int device_index, void* stream, const void* source, void* host, size_t bytes) = nullptr;
};

// For a type of GPU that some back end is built for.
Readback readback_for(regard_device_type type);

}  // namespace regard
