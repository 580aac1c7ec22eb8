// Runs the C ABI as an XLA custom call, on any platform.
#include <memory>
#include <unordered_map>

#include "base/error.hpp"
#include "call.hpp"

namespace regard::xla {
namespace {

constexpr size_t most_plans = 1024;

// Carries an error from one of XLA's functions up to `handle`, which returns it to XLA.
struct Refusal {
  Error* error;
};

void check(Error* error) {
  if (error != nullptr) throw Refusal{error};
}

void check(regard_status status) {
  if (status != REGARD_OK) fail(status, regard_last_error());
}

template <class Answer>
Answer ask(const Invocation& invocation, Error* (*function)(Question<Answer>*)) {
  Question<Answer> question{{sizeof question, nullptr}, invocation.context, {}};
  check(function(&question));
  return question.answer;
}

struct Plan {
  std::shared_ptr<regard_opaque_plan> handle;
  size_t workspace_bytes = 0;
};

// A call's plan is made at its first run on a device. XLA runs programs on a few long-lived threads, so each
// thread has a cache of its own, which needs no lock.
const Plan& plan_for(const Call& call) {
  thread_local std::unordered_map<size_t, Plan> plans;
  if (plans.size() > most_plans) plans.clear();
  Plan& plan = plans[call.hash()];
  if (plan.handle != nullptr && regard_plan_fits(plan.handle.get(), call.get())) return plan;
  regard_plan_handle handle = nullptr;
  check(regard_plan_create(call.get(), &handle));
  regard_plan description{sizeof description};
  check(regard_plan_describe(handle, &description));
  return plan = {{handle, regard_plan_destroy}, description.workspace_bytes};
}

// A workspace from XLA's allocator; only GPUs need one. XLA reuses memory in stream order, so releasing it
// need not wait for the kernels.
std::shared_ptr<void> allocate(const Invocation& invocation, size_t bytes) {
  Allocation allocation{{sizeof allocation, nullptr}, invocation.context, bytes, REGARD_WORKSPACE_ALIGNMENT};
  check(invocation.api->allocate(&allocation));
  return {allocation.data, [&invocation, bytes](void* data) {
            Release release{{sizeof release, nullptr}, invocation.context, bytes, data};
            invocation.api->release(&release);
          }};
}

void execute(const Invocation& invocation, bool capturable) {
  Call call(invocation);
  const Buffer& workspace = *invocation.results.buffers[invocation.results.count - 1];
  regard_execution execution{sizeof execution, nullptr, workspace.data,
                             static_cast<size_t>(workspace.shape[0])};
  if (call.device().type != REGARD_DEVICE_CPU) {
    call.device().index = ask(invocation, invocation.api->device_index);
    execution.stream = ask(invocation, invocation.api->stream);
  }
  const Plan& plan = plan_for(call);
  std::shared_ptr<void> scratch;
  if (!capturable && plan.workspace_bytes > execution.workspace_bytes) {
    scratch = allocate(invocation, plan.workspace_bytes);
    execution.workspace = scratch.get();
    execution.workspace_bytes = plan.workspace_bytes;
  }
  check(regard_plan_run(plan.handle.get(), call.get(), &execution));
}

// Reports a bad index value that an earlier call met on the GPU. This runs in the initialize stage, which XLA
// calls before every run of a program, whereas replaying a command buffer skips the execute stage.
void raise_pending_error(const Invocation& invocation) {
  const regard_device_type type = device_type(invocation.attributes);
  if (type == REGARD_DEVICE_CPU) return;
  check(regard_take_pending_error({type, ask(invocation, invocation.api->device_index)}));
}

ErrorCode code_of(regard_status status) {
  switch (status) {
    case REGARD_INVALID_VALUE:
    case REGARD_INVALID_TYPE:
      return ErrorCode::invalid_argument;
    case REGARD_UNSUPPORTED:
      return ErrorCode::unimplemented;
    case REGARD_OUT_OF_MEMORY:
      return ErrorCode::resource_exhausted;
    default:
      return ErrorCode::internal;
  }
}

Error* handle(const Invocation& invocation, bool capturable) noexcept {
  const auto new_error = [&](ErrorCode code, const char* message) {
    NewError error{{sizeof error, nullptr}, message, code};
    return invocation.api->new_error(&error);
  };
  try {
    Extension* const extension = invocation.header.extensions;
    if (extension != nullptr && extension->kind == ExtensionKind::metadata) {
      Metadata& metadata = *reinterpret_cast<MetadataRequest*>(extension)->answer;
      metadata.version = {{sizeof(Version), nullptr}, major_version, minor_version};
      metadata.traits = capturable ? may_be_captured : 0;
    } else if (invocation.stage == Stage::initialize) {
      raise_pending_error(invocation);
    } else {
      execute(invocation, capturable);
    }
    return nullptr;
  } catch (const Refusal& refusal) {
    return refusal.error;
  } catch (const StatusError& error) {
    return new_error(code_of(error.status()), error.what());
  } catch (const std::exception& error) {
    return new_error(ErrorCode::internal, error.what());
  }
}

}  // namespace

// For programs that this release compiled. It neither allocates nor waits, so a command buffer can hold it.
extern "C" REGARD_API Error* regard_xla_capturable(Invocation* invocation) noexcept {
  return handle(*invocation, true);
}

// For exported programs. Their workspace was sized by another release, and where it is too small this
// allocates.
extern "C" REGARD_API Error* regard_xla_exported(Invocation* invocation) noexcept {
  return handle(*invocation, false);
}

}  // namespace regard::xla
