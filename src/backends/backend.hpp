// What the dispatcher asks of a back end.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "semantics/problem.hpp"

namespace regard {

enum class Pass : uint8_t { forward, backward };

struct Call {
  Pass pass = Pass::forward;
  regard_device device{};
  Problem problem;
  Outputs outputs;
  Gradients gradients;       // in backward
  std::string_view variant;  // empty, or one of the back end's own, which then runs or is refused
};

struct Execution {
  void* stream = nullptr;
  void* workspace = nullptr;  // at least as large as the back end asked for
  int threads = 0;            // 0: as OpenMP says
};

struct Refusal {
  const char* code;  // one word for programs: dtype, head_dim, alignment, option, size, variant, ...
  std::string reason;
};

template <class... Parts>
Refusal refuse(const char* code, const Parts&... parts) {
  return {code, sentence(parts...)};
}

struct DeviceSupport {
  bool usable = false;
  bool experimental = false;
  std::string detail;  // the device's name, or why it is not usable
  std::vector<std::string> variants;
};

// Any size of a call may be 0. Only `run` may touch a tensor's data. All of it is on the path of every
// call, except `kernel_name`, and must be safe from many threads.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // For a device of the back end's type, which need not exist. The answer lives as long as the process.
  virtual const DeviceSupport& support(int device_index) const = 0;

  // For a call on a usable device. The three after it are only for calls that it did not refuse.
  virtual std::optional<Refusal> check(const Call& call) const = 0;
  virtual std::string kernel_name(const Call& call) const = 0;
  virtual size_t workspace_bytes(const Call& call) const = 0;
  virtual void run(const Call& call, const Execution& execution) const = 0;
};

}  // namespace regard
