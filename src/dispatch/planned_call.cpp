#include "dispatch/planned_call.hpp"

#include <algorithm>
#include <cstdio>

#include "base/environment.hpp"
#include "dispatch/pending_error.hpp"
#include "semantics/validate.hpp"

namespace regard {
namespace {

// OpenMP ends the process if it cannot start a thread, so the count is capped. No result depends on it.
constexpr int64_t most_threads = 1024;

Execution validate_execution(const regard_execution& given, size_t bytes_needed) {
  if (given.threads < 0)
    fail(REGARD_INVALID_VALUE, "threads is ", given.threads, ", but must not be negative");
  if (given.workspace_bytes < bytes_needed) {
    fail(REGARD_INVALID_VALUE, "workspace_bytes is ", given.workspace_bytes, ", but this call needs ",
         bytes_needed, ", as its plan tells");
  }
  const auto address = reinterpret_cast<uintptr_t>(given.workspace);
  if (bytes_needed > 0 && (address == 0 || address % REGARD_WORKSPACE_ALIGNMENT != 0)) {
    fail(REGARD_INVALID_VALUE, "workspace is at ", given.workspace, ", but must be memory aligned to ",
         int{REGARD_WORKSPACE_ALIGNMENT}, " bytes");
  }
  return {given.stream, given.workspace, static_cast<int>(std::min(given.threads, most_threads)),
          given.reuses_work_list};
}

}  // namespace

PlannedCall::PlannedCall(const Description& given) : candidacy_(given) {
  std::ranges::transform(steering_variables, steering_.begin(), environment_text);
  const Choice choice = candidacy_.choose();
  backend_ = choice.name;
  plan_ = choice.backend->plan(candidacy_.call());
  if (candidacy_.call().problem.may_round_to_8_bits && !plan_.rounds_to_8_bits)
    plan_.kernel += ", in 16 bits";
  if (given.operation == Operation::tangent && candidacy_.call().outputs.out.given() && !plan_.writes_outputs)
    plan_forward_apart(*choice.backend);
}

// Plans a forward pass to write a tangent's outputs. The two run in turn, so they share the workspace.
void PlannedCall::plan_forward_apart(const Backend& backend) {
  const Description& given = candidacy_.given();
  forward_ =
      std::make_unique<const PlannedCall>(Description{Operation::forward, given.problem, given.outputs});
  Call tangent = candidacy_.call();
  tangent.outputs = {};
  plan_ = backend.plan(tangent);
  plan_.kernel = sentence(forward_->plan_.kernel, "; ", plan_.kernel);
  plan_.workspace_bytes = std::max(plan_.workspace_bytes, forward_->plan_.workspace_bytes);
}

bool PlannedCall::is_for(const Description& given) const { return are_alike(candidacy_.given(), given); }

bool PlannedCall::fits(const Description& given) const {
  return is_for(given) && std::ranges::equal(steering_, steering_variables, {}, {}, environment_text);
}

void PlannedCall::run(const Description& given, const regard_execution& execution) const {
  if (!is_for(given)) {
    fail(REGARD_INVALID_VALUE, "call differs from the plan's in ",
         describe_difference(candidacy_.given(), given),
         ", but may differ only in dropout's seed and offset, and in addresses that agree modulo ",
         int{REGARD_ALIGNMENT});
  }
  Call call = candidacy_.call();
  bind(given, call);
  Execution checked = validate_execution(execution, plan_.workspace_bytes);
  throw_pending_error(call.device);
  checked.pending = &pending_fault(call.device);
  if (environment_flag("REGARD_LOG")) log();
  if (forward_) {
    Call forward = forward_->candidacy_.call();
    bind({Operation::forward, given.problem, given.outputs}, forward);
    checked.reuses_work_list = false;
    forward_->plan_.run(forward, checked);
    call.outputs = {};
  }
  plan_.run(call, checked);
}

void PlannedCall::log() const {
  const Call& call = candidacy_.call();
  const Problem& problem = call.problem;
  const std::string line = sentence(
      "regard: ", name_of(call.operation), " on ", device_type_names[call.device.type], ':',
      call.device.index, ", ", name_of(problem.q.dtype), ", batch ", problem.batch, ", heads ", problem.heads,
      '/', problem.kv_heads, ", tokens ", problem.queries.capacity, '/', problem.keys.capacity, ", dims ",
      problem.dim, '/', problem.dim_v, ": ", backend_, " (", plan_.kernel, ")\n");
  std::fputs(line.c_str(), stderr);
}

}  // namespace regard
