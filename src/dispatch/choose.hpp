// Which back end runs a call, and why the others do not.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "dispatch/table.hpp"

namespace regard {

// The back end that a caller asks for, if any.
struct Request {
  const NamedBackend* named = nullptr;
  std::string_view variant;
};

// From "name" or "name:variant". Null or empty text follows REGARD_BACKEND.
Request parse_request(const char* text);

struct Choice {
  std::string_view name;
  const Backend* backend = nullptr;
};

// Throws REGARD_UNSUPPORTED, with every reason, where none will run the call.
Choice choose(const Call& call, const Request& request);

struct Verdict {
  regard_state state = REGARD_ABLE;
  const char* code = "";
  std::string reason;
};

Verdict explain(const Call& call, const Request& request, const NamedBackend& backend);

// What a back end can do on this machine, whatever the call.
struct Availability {
  regard_state state = REGARD_NOT_BUILT;
  regard_device device{};
  DeviceSupport support;
};

Availability availability_of(const NamedBackend& backend);

// "cpu", "cuda" or "hip".
const char* device_type_name(regard_device_type type);

template <class Range, class Text = std::identity>
std::string joined(const Range& range, const char* separator, Text text = {}) {
  std::string all;
  for (const auto& item : range) all.append(all.empty() ? "" : separator).append(std::invoke(text, item));
  return all;
}

}  // namespace regard
