// What the dispatcher asks of a back end.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "semantics/append.hpp"
#include "semantics/check_indices.hpp"
#include "semantics/features.hpp"

namespace regard {

struct Call : Operands {
  Operation operation = Operation::forward;
  regard_device device{};
  Features features;
  bool named = false;        // the caller asked for this back end, so no other will stand in
  std::string_view variant;  // empty, or one of the back end's own, which then runs or is refused
};

struct Execution {
  void* stream = nullptr;
  void* workspace = nullptr;  // at least as large as the plan asked for
  int threads = 0;            // 0: as OpenMP says, within the CPU quota
  bool reuses_work_list = false;
  // Where a GPU leaves a fault for a later call: host memory, alone in its page.
  IndexFault* pending = nullptr;
};

// All that a back end decides about a call before it sees any data.
struct Plan {
  std::string kernel;  // for people to read
  std::string copies;  // the inputs that it first copies, with commas between
  size_t workspace_bytes = 0;
  // For calls that differ from the planned one only in their addresses and dropout's seed and offset.
  // It must check the index tensors, as `host_plan` and `gpu::make_plan` do, and be safe from many threads.
  std::function<void(const Call&, const Execution&)> run;
  bool rounds_to_8_bits = false;  // as `Problem::may_round_to_8_bits` lets it
  bool writes_outputs = false;  // of a tangent that has them. If not, forward runs first, and this sees none
};

// For kernels that run on the CPU, in memory of their own.
template <class Kernels>
Plan host_plan(std::string kernel, Kernels kernels) {  // NOLINT(performance-unnecessary-value-param)
  return {.kernel = std::move(kernel), .run = [kernels](const Call& call, const Execution& execution) {
            check_indices(call.problem);
            kernels(call, execution.threads);
          }};
}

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

// Any size of a call may be 0. All of this must be safe from many threads.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // For a device of the back end's type, which need not exist. The answer lives as long as the process.
  virtual const DeviceSupport& support(int device_index) const = 0;

  // All that its kernels carry out. The dispatcher refuses a call that has any other feature.
  virtual Features features() const = 0;

  // Its other limits, for a call on a usable device that has only those features.
  virtual std::optional<Refusal> check(const Call& /*call*/) const { return std::nullopt; }

  // For a call that it has not refused.
  virtual Plan plan(const Call& call) const = 0;

  // Queues it on a usable GPU, and returns whether this back end has a kernel for that.
  virtual bool append(const Append& /*append*/, regard_device /*device*/,
                      const Execution& /*execution*/) const {
    return false;
  }
};

}  // namespace regard
