#include "call.hpp"

#include <utility>

namespace regard::python {

const Argument& argument_of(PyObject* name) {
  const auto* found = std::ranges::find(arguments, std::string_view(text_of(name)), &Argument::name);
  if (found == std::end(arguments)) raise(PyExc_TypeError, "got an unexpected keyword argument %R", name);
  return *found;
}

Call::Call(PyObject* operation, PyObject* options, PyObject* tensors, PyObject* results) {
  call_.operation = REGARD_FORWARD + choice("operation", operation, operations);
  if (call_.operation == REGARD_BACKWARD) call_.gradients = &structs_.gradients;
  read_options(options, structs_.problem);
  read_tensors(tensors);
  for (Py_ssize_t place = 0; place < checked(PyTuple_Size(results)); ++place) {
    lay_out(argument_of(PyTuple_GetItem(results, place)));
  }
}

regard_tensor& Call::Structs::tensor(const Argument& argument) {
  if (argument.kind != Kind::tensor) raise(PyExc_TypeError, "%s is not a tensor", argument.name.data());
  void* const holders[] = {&problem, &outputs, &gradients};
  return field_at<regard_tensor>(holders[static_cast<int>(argument.holder)], argument.field);
}

void Call::read_tensors(PyObject* tensors) {
  regard_device& shared = structs_.problem.device;
  PyObject *name, *array, *first = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(tensors, &place, &name, &array) != 0;) {
    const Argument& argument = argument_of(name);
    const regard_device device = read_tensor(argument.name.data(), array, tensor(argument));
    if (first == nullptr) first = name, shared = device;
    if (device.type == shared.type && device.index == shared.index) continue;
    raise(PyExc_ValueError, "%U is on %s:%d and %U on %s:%d; all must be on one device", name,
          device_types[device.type].data(), device.index, first, device_types[shared.type].data(),
          shared.index);
  }
}

// Where q or v has too few axes, this reads zeros, and the library then refuses that tensor.
void Call::lay_out(const Argument& result) {
  const regard_problem& problem = structs_.problem;
  regard_tensor& laid = tensor(result);
  if (!result.gradient_of.empty()) {
    laid = tensor(primal_of(result));
  } else if (result.form == Form::tokens) {
    laid = problem.q;
    laid.shape[std::max(laid.rank - 1, 0)] = problem.v.shape[std::max(problem.v.rank - 1, 0)];
  } else {
    laid = {.dtype = REGARD_FLOAT32};
    const std::string_view layout = layouts[problem.layout];
    for (const char role : result.axes) {
      const size_t axis = role == 'i' ? layout.find_first_of("st") : layout.find(role);
      if (role == '2') laid.shape[laid.rank++] = 2;
      if (axis != std::string_view::npos) laid.shape[laid.rank++] = problem.q.shape[axis];
    }
  }
  laid.data = nullptr;
  make_dense(laid);
}

size_t Call::hash() const {
  Structs key = structs_;
  for (const Argument& argument : arguments) {
    if (argument.kind != Kind::tensor) continue;
    void*& data = key.tensor(argument).data;
    data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) % REGARD_ALIGNMENT);
  }
  constexpr std::hash<std::string_view> hash_of;
  const char* backend = std::exchange(key.problem.backend, nullptr);
  return hash_of({reinterpret_cast<const char*>(&key), sizeof(key)}) ^
         hash_of(backend != nullptr ? backend : "");
}

}  // namespace regard::python
