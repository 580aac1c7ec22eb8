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

// Forward where `gradients` is null, as in regard.h.
class Invocation {
 public:
  Invocation(const regard_problem& problem, const regard_outputs& outputs, const regard_gradients* gradients)
      : problem_(sized(problem)),
        outputs_(sized(outputs)),
        gradients_(gradients != nullptr ? sized(*gradients) : regard_gradients{}),
        is_backward_(gradients != nullptr) {}

  regard_plan plan() const {
    auto plan = sized<regard_plan>();
    throw_unless_ok(regard_get_plan(&problem_, &outputs_, gradients(), &plan));
    return plan;
  }

  std::vector<regard_verdict> explain() const {
    std::vector<regard_verdict> verdicts(regard_backend_count(), sized<regard_verdict>());
    int32_t backend = 0;
    for (regard_verdict& verdict : verdicts) {
      throw_unless_ok(regard_explain(&problem_, &outputs_, gradients(), backend++, &verdict));
    }
    return verdicts;
  }

  void run(regard_execution execution) const {
    execution = sized(execution);
    std::unique_ptr<std::byte[]> workspace;
    if (problem_.device.type == REGARD_DEVICE_CPU && execution.workspace == nullptr) {
      execution.workspace_bytes = plan().workspace_bytes;
      workspace.reset(new std::byte[execution.workspace_bytes]);  // NOLINT(modernize-make-unique): not zeroed
      execution.workspace = workspace.get();
    }
    throw_unless_ok(is_backward_ ? regard_backward(&problem_, &outputs_, &gradients_, &execution)
                                 : regard_forward(&problem_, &outputs_, &execution));
  }

 private:
  const regard_gradients* gradients() const { return is_backward_ ? &gradients_ : nullptr; }

  regard_problem problem_;
  regard_outputs outputs_;
  regard_gradients gradients_;
  bool is_backward_;
};

}  // namespace detail

// On the CPU, these two allocate the workspace where `execution` has none.
inline void forward(const regard_problem& problem, const regard_outputs& outputs,
                    const regard_execution& execution = {}) {
  detail::Invocation(problem, outputs, nullptr).run(execution);
}

inline void backward(const regard_problem& problem, const regard_outputs& outputs,
                     const regard_gradients& gradients, const regard_execution& execution = {}) {
  detail::Invocation(problem, outputs, &gradients).run(execution);
}

// These two describe backward where `gradients` is given.
inline regard_plan plan(const regard_problem& problem, const regard_outputs& outputs,
                        const regard_gradients* gradients = nullptr) {
  return detail::Invocation(problem, outputs, gradients).plan();
}

inline std::vector<regard_verdict> explain(const regard_problem& problem, const regard_outputs& outputs,
                                           const regard_gradients* gradients = nullptr) {
  return detail::Invocation(problem, outputs, gradients).explain();
}

inline std::vector<regard_backend_info> backends() {
  std::vector<regard_backend_info> infos(regard_backend_count(), detail::sized<regard_backend_info>());
  int32_t backend = 0;
  for (regard_backend_info& info : infos) detail::throw_unless_ok(regard_describe_backend(backend++, &info));
  return infos;
}

}  // namespace regard
