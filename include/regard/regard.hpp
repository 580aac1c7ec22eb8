// A thin C++17 layer over regard.h. It takes the same structs, sets their `struct_size`, and throws.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <vector>

#include "regard/regard.h"

namespace regard {

class Error : public std::runtime_error {
 public:
  Error(regard_status status, const char* message) : std::runtime_error(message), status_(status) {}

  regard_status status() const { return status_; }

 private:
  regard_status status_;
};

// Strides are in elements. With none, the tensor is contiguous.
inline regard_tensor tensor(const void* data, regard_dtype dtype, std::initializer_list<int64_t> shape,
                            std::initializer_list<int64_t> strides = {}) {
  if (shape.size() > REGARD_MAX_RANK || (strides.size() != 0 && strides.size() != shape.size())) {
    throw Error(REGARD_INVALID_VALUE, "a tensor has up to 4 axes, and a stride for each of them or for none");
  }
  regard_tensor result{const_cast<void*>(data), dtype, static_cast<int32_t>(shape.size()), {}, {}};
  uint64_t step = 1;  // unsigned, since it may wrap for a shape that the library will refuse
  for (int axis = result.rank - 1; axis >= 0; --axis) {
    result.shape[axis] = shape.begin()[axis];
    result.strides[axis] = strides.size() != 0 ? strides.begin()[axis] : static_cast<int64_t>(step);
    step *= static_cast<uint64_t>(result.shape[axis]);
  }
  return result;
}

namespace detail {

inline void throw_unless_ok(regard_status status) {
  if (status != REGARD_OK) throw Error(status, regard_last_error());
}

template <class Struct>
Struct sized(Struct value = {}) {
  value.struct_size = sizeof(Struct);
  return value;
}

// The structs of one call, with their sizes set. Its operation follows from which of them are given.
class Invocation {
 public:
  Invocation(const regard_problem& problem, const regard_outputs& outputs, const regard_gradients* gradients,
             const regard_tangents* tangents = nullptr)
      : problem_(sized(problem)), outputs_(sized(outputs)) {
    if (gradients != nullptr) call_.gradients = &(gradients_ = sized(*gradients));
    if (tangents != nullptr) call_.tangents = &(tangents_ = sized(*tangents));
    if (gradients != nullptr) call_.operation = REGARD_BACKWARD;
    if (tangents != nullptr) call_.operation = gradients != nullptr ? REGARD_SECOND : REGARD_TANGENT;
  }
  Invocation(const Invocation&) = delete;
  Invocation& operator=(const Invocation&) = delete;

  regard_call& call() { return call_; }

 private:
  regard_problem problem_;
  regard_outputs outputs_;
  regard_gradients gradients_{};
  regard_tangents tangents_{};
  regard_call call_{sizeof call_, REGARD_FORWARD, &problem_, &outputs_, nullptr, nullptr};
};

}  // namespace detail

// Owns a regard_plan_handle.
class PlanHandle {
 public:
  PlanHandle(regard_operation operation, const regard_problem& problem, const regard_outputs& outputs,
             const regard_gradients* gradients = nullptr, const regard_tangents* tangents = nullptr) {
    detail::Invocation invocation(problem, outputs, gradients, tangents);
    invocation.call().operation = operation;
    regard_plan_handle handle = nullptr;
    detail::throw_unless_ok(regard_plan_create(&invocation.call(), &handle));
    handle_.reset(handle);
  }

  regard_plan describe() const {
    auto plan = detail::sized<regard_plan>();
    detail::throw_unless_ok(regard_plan_describe(handle_.get(), &plan));
    return plan;
  }

  // On the CPU, it allocates the workspace where `execution` has none.
  void run(const regard_problem& problem, const regard_outputs& outputs,
           const regard_gradients* gradients = nullptr, regard_execution execution = {},
           const regard_tangents* tangents = nullptr) const {
    execution = detail::sized(execution);
    std::unique_ptr<std::byte[]> workspace;
    if (problem.device.type == REGARD_DEVICE_CPU && execution.workspace == nullptr) {
      execution.workspace_bytes = describe().workspace_bytes;
      workspace.reset(new std::byte[execution.workspace_bytes]);  // NOLINT(modernize-make-unique): not zeroed
      execution.workspace = workspace.get();
    }
    detail::Invocation invocation(problem, outputs, gradients, tangents);
    detail::throw_unless_ok(regard_plan_run(handle_.get(), &invocation.call(), &execution));
  }

 private:
  std::unique_ptr<regard_opaque_plan, void (*)(regard_plan_handle)> handle_{nullptr, regard_plan_destroy};
};

inline void forward(const regard_problem& problem, const regard_outputs& outputs,
                    const regard_execution& execution = {}) {
  PlanHandle(REGARD_FORWARD, problem, outputs).run(problem, outputs, nullptr, execution);
}

inline void backward(const regard_problem& problem, const regard_outputs& outputs,
                     const regard_gradients& gradients, const regard_execution& execution = {}) {
  PlanHandle(REGARD_BACKWARD, problem, outputs, &gradients).run(problem, outputs, &gradients, execution);
}

inline void append(regard_append_call call, regard_execution execution = {}) {
  call = detail::sized(call);
  execution = detail::sized(execution);
  detail::throw_unless_ok(regard_append(&call, &execution));
}

// `plan` and `explain` describe backward where `gradients` is given, and otherwise forward.
inline regard_plan plan(const regard_problem& problem, const regard_outputs& outputs,
                        const regard_gradients* gradients = nullptr) {
  return PlanHandle(gradients != nullptr ? REGARD_BACKWARD : REGARD_FORWARD, problem, outputs, gradients)
      .describe();
}

inline std::vector<regard_verdict> explain(const regard_problem& problem, const regard_outputs& outputs,
                                           const regard_gradients* gradients = nullptr) {
  detail::Invocation invocation(problem, outputs, gradients);
  const regard_call& call = invocation.call();
  std::vector<regard_verdict> verdicts(regard_backend_count(), detail::sized<regard_verdict>());
  int32_t backend = 0;
  for (regard_verdict& verdict : verdicts)
    detail::throw_unless_ok(regard_explain(call.problem, call.outputs, call.gradients, backend++, &verdict));
  return verdicts;
}

inline std::vector<regard_backend_info> backends() {
  std::vector<regard_backend_info> infos(regard_backend_count(), detail::sized<regard_backend_info>());
  int32_t backend = 0;
  for (regard_backend_info& info : infos) detail::throw_unless_ok(regard_describe_backend(backend++, &info));
  return infos;
}

}  // namespace regard
