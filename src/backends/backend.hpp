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

// A validated call, with what the dispatcher knows about it.
struct Call : Operands {
  Operation operation = Operation::forward;
  regard_device device{};
  Features features;
  bool named = false;        // the caller asked for this back end, so no other will stand in
  std::string_view variant;  // empty, or the variant that the back end must run or refuse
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
  // Runs a call that differs from the planned one only in its addresses and dropout's seed and offset.
  // It must check the index tensors, as `host_plan` and `gpu::make_plan` do, and be safe from many threads.
  std::function<void(const Call&, const Execution&)> run;
  bool rounds_to_8_bits = false;  // whether it makes use of `Problem::may_round_to_8_bits`
  // Whether a tangent's kernels also write its `outputs`. If not, the dispatcher runs forward for them first,
  // and passes the tangent no outputs.
  bool writes_outputs = false;
};

// The plan for kernels that run on the CPU and need no workspace. It checks the index tensors first.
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

// Any size of a call may be 0. Every function must be safe from many threads.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // Whether it can run on this device, which need not exist. The answer lives as long as the process.
  virtual const DeviceSupport& support(int device_index) const = 0;

  // The features that its kernels implement. The dispatcher refuses a call that has any other.
  virtual Features features() const = 0;

  // Checks its other limits, such as sizes and alignment. It is asked only once the device and the call's
  // features have passed.
  virtual std::optional<Refusal> check(const Call& /*call*/) const { return std::nullopt; }

  // Plans a call that `check` has not refused.
  virtual Plan plan(const Call& call) const = 0;

  // Queues an append on a usable GPU. Returns false if this back end has no kernel for appending.
  virtual bool append(const Append& /*append*/, regard_device /*device*/,
                      const Execution& /*execution*/) const {
    return false;
  }
};

}  // namespace regard
