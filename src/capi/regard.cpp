#include "regard/regard.h"

#include <new>

#include "capi/structs.hpp"
#include "dispatch/run.hpp"
#include "semantics/validate.hpp"

namespace regard::capi {
namespace {

// Of fixed size, so that reporting a failure cannot fail.
thread_local char last_error[1024];

regard_status report(regard_status status, const char* message) noexcept {
  write_text(last_error, message);
  return status;
}

// No exception crosses the C ABI.
template <class Action>
regard_status guarded(Action action) noexcept {
  try {
    action();
    return REGARD_OK;
  } catch (const StatusError& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(REGARD_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::length_error&) {
    return report(REGARD_OUT_OF_MEMORY, "the call needs more host memory than can be addressed");
  } catch (const std::exception& error) {
    return report(REGARD_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(REGARD_INTERNAL_ERROR, "an exception of unknown type");
  }
}

struct RequestedCall {
  Call call;
  Request request;
};

// It is backward where `gradients` is given.
RequestedCall read_call(const regard_problem* problem, const regard_outputs* outputs,
                        const regard_gradients* gradients, Purpose purpose) {
  const regard_problem given = read_struct("problem", problem);
  RequestedCall read{
      .call = {.device = validate_device(given.device), .problem = validate_problem(given, purpose)}};
  const ValidProblem valid{given, read.call.problem, purpose};
  if (gradients == nullptr) {
    read.call.outputs = validate_written_outputs(valid, read_struct("outputs", outputs));
  } else {
    read.call.pass = Pass::backward;
    read.call.outputs = validate_saved_outputs(valid, read_struct("outputs", outputs));
    read.call.gradients = validate_gradients(valid, read_struct("gradients", gradients));
  }
  read.request = parse_request(given.backend);
  read.call.variant = read.request.variant;
  return read;
}

void run_call(const regard_problem* problem, const regard_outputs* outputs, const regard_gradients* gradients,
              const regard_execution* execution) {
  const auto [call, request] = read_call(problem, outputs, gradients, Purpose::run);
  run(call, request, execution != nullptr ? read_struct("execution", execution) : regard_execution{});
}

const NamedBackend& backend_numbered(int32_t number) {
  if (number < 0 || number >= regard_backend_count()) {
    fail(REGARD_INVALID_VALUE, "backend is ", number, ", but must be from 0 to ", regard_backend_count() - 1);
  }
  return backend_table()[number];
}

regard_plan plan_of(const RequestedCall& read) {
  const Choice choice = choose(read.call, read.request);
  regard_plan plan{.workspace_bytes = choice.backend->workspace_bytes(read.call)};
  write_text(plan.backend, choice.name);
  write_text(plan.kernel, choice.backend->kernel_name(read.call));
  return plan;
}

regard_verdict verdict_of(const RequestedCall& read, const NamedBackend& backend) {
  const Verdict found = explain(read.call, read.request, backend);
  regard_verdict verdict{.state = found.state};
  write_text(verdict.backend, backend.name);
  write_text(verdict.code, found.code);
  write_text(verdict.reason, found.reason);
  return verdict;
}

regard_backend_info info_of(const NamedBackend& backend) {
  const Availability found = availability_of(backend);
  regard_backend_info info{
      .state = found.state, .device = found.device, .experimental = found.support.experimental};
  write_text(info.name, backend.name);
  write_text(info.detail, found.support.detail);
  write_text(info.variants, joined(found.support.variants, ","));
  return info;
}

}  // namespace
}  // namespace regard::capi

namespace capi = regard::capi;
using regard::Purpose;

const char* regard_last_error() { return capi::last_error; }

const char* regard_version() { return REGARD_VERSION; }

regard_status regard_forward(const regard_problem* problem, const regard_outputs* outputs,
                             const regard_execution* execution) {
  return capi::guarded([&] { capi::run_call(problem, outputs, nullptr, execution); });
}

regard_status regard_backward(const regard_problem* problem, const regard_outputs* outputs,
                              const regard_gradients* gradients, const regard_execution* execution) {
  return capi::guarded([&] {
    capi::checked_size("gradients", gradients);
    capi::run_call(problem, outputs, gradients, execution);
  });
}

regard_status regard_get_plan(const regard_problem* problem, const regard_outputs* outputs,
                              const regard_gradients* gradients, regard_plan* plan) {
  return capi::guarded([&] {
    capi::write_struct("plan", plan,
                       capi::plan_of(capi::read_call(problem, outputs, gradients, Purpose::plan)));
  });
}

int32_t regard_backend_count() { return static_cast<int32_t>(regard::backend_table().size()); }

regard_status regard_explain(const regard_problem* problem, const regard_outputs* outputs,
                             const regard_gradients* gradients, int32_t backend, regard_verdict* verdict) {
  return capi::guarded([&] {
    const capi::RequestedCall read = capi::read_call(problem, outputs, gradients, Purpose::plan);
    capi::write_struct("verdict", verdict, capi::verdict_of(read, capi::backend_numbered(backend)));
  });
}

regard_status regard_describe_backend(int32_t backend, regard_backend_info* info) {
  return capi::guarded(
      [&] { capi::write_struct("info", info, capi::info_of(capi::backend_numbered(backend))); });
}
