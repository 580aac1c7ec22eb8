// The functions of regard.h. Each copies the caller's structs, and turns exceptions into a status.
#include "regard/regard.h"

#include <new>

#include "capi/structs.hpp"
#include "dispatch/append.hpp"
#include "dispatch/pending_error.hpp"
#include "dispatch/planned_call.hpp"
#include "semantics/validate.hpp"

struct regard_opaque_plan : regard::PlannedCall {
  using PlannedCall::PlannedCall;
};

namespace regard::capi {
namespace {

// The buffer has a fixed size, so that reporting a failure cannot itself fail.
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

template <class T>
T read_if_taken(const char* name, const T* given, bool (*takes)(Operation), Operation operation) {
  if (takes(operation)) return read_struct(name, given);
  if (given != nullptr) reject(name, " is given, but the operation is ", name_of(operation));
  return {};
}

Description read_call(const regard_call* given) {
  const regard_call call = read_struct("call", given);
  if (call.operation < REGARD_FORWARD || call.operation > REGARD_SECOND)
    reject("operation is ", call.operation, ", but must be one of regard_operation's");
  const auto operation = static_cast<Operation>(call.operation);
  return {operation, read_struct("problem", call.problem), read_struct("outputs", call.outputs),
          read_if_taken("gradients", call.gradients, has_gradients, operation),
          read_if_taken("tangents", call.tangents, has_tangents, operation)};
}

Description read_call(regard_operation operation, const regard_problem* problem,
                      const regard_outputs* outputs, const regard_gradients* gradients) {
  const regard_call call{sizeof call, operation, problem, outputs, gradients};
  return read_call(&call);
}

// The operation that regard_get_plan and regard_explain describe.
regard_operation operation_for(const regard_gradients* gradients) {
  return gradients != nullptr ? REGARD_BACKWARD : REGARD_FORWARD;
}

regard_execution read_execution(const regard_execution* execution) {
  return execution != nullptr ? read_struct("execution", execution) : regard_execution{};
}

void plan_and_run(const Description& given, const regard_execution* execution) {
  PlannedCall(given).run(given, read_execution(execution));
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) reject(name, " is NULL, but this call needs it");
  return *pointer;
}

const NamedBackend& backend_numbered(int32_t number) {
  if (number < 0 || number >= regard_backend_count()) {
    fail(REGARD_INVALID_VALUE, "backend is ", number, ", but must be from 0 to ", regard_backend_count() - 1);
  }
  return backend_table()[number];
}

regard_plan description_of(const PlannedCall& planned) {
  regard_plan plan{.workspace_bytes = planned.plan().workspace_bytes};
  write_text(plan.backend, planned.backend());
  write_text(plan.kernel, planned.plan().kernel);
  write_text(plan.copies, planned.plan().copies);
  return plan;
}

regard_verdict verdict_of(const Candidacy& candidacy, const NamedBackend& backend) {
  const Verdict found = candidacy.explain(backend);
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
using regard::PlannedCall;

const char* regard_last_error() { return capi::last_error; }

const char* regard_version() { return REGARD_VERSION; }

regard_status regard_forward(const regard_problem* problem, const regard_outputs* outputs,
                             const regard_execution* execution) {
  return capi::guarded(
      [&] { capi::plan_and_run(capi::read_call(REGARD_FORWARD, problem, outputs, nullptr), execution); });
}

regard_status regard_backward(const regard_problem* problem, const regard_outputs* outputs,
                              const regard_gradients* gradients, const regard_execution* execution) {
  return capi::guarded(
      [&] { capi::plan_and_run(capi::read_call(REGARD_BACKWARD, problem, outputs, gradients), execution); });
}

regard_status regard_take_pending_error(regard_device device) {
  return capi::guarded([&] { regard::throw_pending_error(regard::validate_device(device)); });
}

regard_status regard_get_plan(const regard_problem* problem, const regard_outputs* outputs,
                              const regard_gradients* gradients, regard_plan* plan) {
  return capi::guarded([&] {
    const PlannedCall planned(capi::read_call(capi::operation_for(gradients), problem, outputs, gradients));
    capi::write_struct("plan", plan, capi::description_of(planned));
  });
}

int32_t regard_backend_count() { return static_cast<int32_t>(regard::backend_table().size()); }

regard_status regard_explain(const regard_problem* problem, const regard_outputs* outputs,
                             const regard_gradients* gradients, int32_t backend, regard_verdict* verdict) {
  return capi::guarded([&] {
    const regard::Candidacy candidacy(
        capi::read_call(capi::operation_for(gradients), problem, outputs, gradients));
    capi::write_struct("verdict", verdict, capi::verdict_of(candidacy, capi::backend_numbered(backend)));
  });
}

regard_status regard_describe_backend(int32_t backend, regard_backend_info* info) {
  return capi::guarded(
      [&] { capi::write_struct("info", info, capi::info_of(capi::backend_numbered(backend))); });
}

regard_status regard_plan_create(const regard_call* call, regard_plan_handle* plan) {
  return capi::guarded([&] {
    capi::required("plan", plan) = nullptr;
    *plan = new regard_opaque_plan(capi::read_call(call));
  });
}

regard_status regard_plan_describe(regard_plan_handle plan, regard_plan* description) {
  return capi::guarded([&] {
    capi::write_struct("description", description, capi::description_of(capi::required("plan", plan)));
  });
}

bool regard_plan_fits(regard_plan_handle plan, const regard_call* call) {
  bool fits = false;
  capi::guarded([&] { fits = capi::required("plan", plan).fits(capi::read_call(call)); });
  return fits;
}

regard_status regard_plan_run(regard_plan_handle plan, const regard_call* call,
                              const regard_execution* execution) {
  return capi::guarded(
      [&] { capi::required("plan", plan).run(capi::read_call(call), capi::read_execution(execution)); });
}

void regard_plan_destroy(regard_plan_handle plan) { delete plan; }

regard_status regard_append(const regard_append_call* call, const regard_execution* execution) {
  return capi::guarded(
      [&] { regard::run_append(capi::read_struct("call", call), capi::read_execution(execution).stream); });
}
