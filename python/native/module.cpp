// regard._native: the C ABI for Python. _native.pyi describes its functions.
#include <unordered_map>

#include "call.hpp"

namespace regard::python {
namespace {

constexpr const char* states[] = {"chosen", "able", "refused", "not built", "no device"};
constexpr size_t most_plans = 1024;
constexpr int most_gpus = 64;

PyObject* unsupported = nullptr;

void check(regard_status status) {
  if (status == REGARD_OK) return;
  PyObject* const types[] = {nullptr, PyExc_ValueError, PyExc_TypeError, unsupported, PyExc_MemoryError};
  raise(status <= REGARD_OUT_OF_MEMORY ? types[status] : PyExc_RuntimeError, "%s", regard_last_error());
}

// The CPU's work is long, and a GPU's launch waits while its queue is full.
template <class... Values>
void check_without_gil(regard_status (*function)(Values...), std::type_identity_t<Values>... values) {
  PyThreadState* thread = PyEval_SaveThread();
  const regard_status status = function(values...);
  PyEval_RestoreThread(thread);
  check(status);
}

struct Plan {
  std::shared_ptr<regard_opaque_plan> handle;  // shared, since another thread may evict it during a run
  size_t workspace_bytes = 0;
};

regard_plan describe(regard_plan_handle plan) {
  regard_plan description{sizeof(description)};
  check(regard_plan_describe(plan, &description));
  return description;
}

Plan plan_for(const Call& call) {
  static std::unordered_map<size_t, Plan> plans;  // guarded by the GIL
  const size_t hash = call.hash();
  const auto found = plans.find(hash);
  if (found != plans.end() && regard_plan_fits(found->second.handle.get(), call.get())) return found->second;
  regard_plan_handle handle = nullptr;
  check_without_gil(regard_plan_create, call.get(), &handle);
  if (plans.size() == most_plans) plans.clear();
  return plans[hash] = {{handle, regard_plan_destroy}, describe(handle).workspace_bytes};
}

Object allocate_with(PyObject* allocate, PyObject* q, const char* dtype, regard_tensor& tensor) {
  const auto sizes = [&](const int64_t* values) {
    return tuple_of(tensor.rank, [&](Py_ssize_t axis) { return own(PyLong_FromLongLong(values[axis])); });
  };
  const Object shape = sizes(tensor.shape), strides = sizes(tensor.strides);
  Object array = own(PyObject_CallFunction(allocate, "OsOO", q, dtype, shape.get(), strides.get()));
  read_tensor("a result", array.get(), tensor);
  return array;
}

Object run(PyObject* given) {
  PyObject *operation, *options, *tensors, *results, *allocate, *stream = Py_None;
  regard_execution execution{sizeof(execution)};
  checked(PyArg_ParseTuple(given, "OO!O!OOl|O", &operation, &PyDict_Type, &options, &PyDict_Type, &tensors,
                           &results, &allocate, &execution.threads, &stream));
  Call call(operation, options, tensors, results);
  Plan plan = plan_for(call);  // refuses bad input before anything is allocated
  PyObject* q = PyDict_GetItemString(tensors, "q");
  Object arrays = tuple_of(PyTuple_Size(results), [&](Py_ssize_t place) {
    regard_tensor& result = call.tensor(argument_of(PyTuple_GetItem(results, place)));
    return allocate_with(allocate, q, dtypes[result.dtype].data(), result);
  });
  if (!regard_plan_fits(plan.handle.get(), call.get()))
    plan = plan_for(call);  // the results got other strides
  regard_tensor words{
      .rank = 1, .shape = {static_cast<int64_t>(plan.workspace_bytes + 3) / 4}, .strides = {1}};
  const Object workspace = plan.workspace_bytes == 0 ? nullptr : allocate_with(allocate, q, "int32", words);
  execution.workspace = words.data;
  execution.workspace_bytes = plan.workspace_bytes;
  execution.stream =
      stream == Py_None ? current_stream(q, call.get()->problem->device) : checked(PyLong_AsVoidPtr(stream));
  check_without_gil(regard_plan_run, plan.handle.get(), call.get(), &execution);
  return arrays;
}

Call described_call(PyObject* given) {
  PyObject *operation, *options, *tensors, *results;
  checked(PyArg_ParseTuple(given, "OO!O!O", &operation, &PyDict_Type, &options, &PyDict_Type, &tensors,
                           &results));
  return {operation, options, tensors, results};
}

Object plan(PyObject* given) {
  const regard_plan plan = describe(plan_for(described_call(given)).handle.get());
  return build("sssn", plan.backend, plan.kernel, plan.copies, static_cast<Py_ssize_t>(plan.workspace_bytes));
}

Object judge(PyObject* given) {
  const Call described = described_call(given);
  const regard_call& call = *described.get();
  return tuple_of(regard_backend_count(), [&](int32_t backend) {
    regard_verdict verdict{sizeof(verdict)};
    check(regard_explain(call.problem, call.outputs, call.gradients, backend, &verdict));
    return build("ssss", verdict.backend, states[verdict.state], verdict.code, verdict.reason);
  });
}

Object describe_backends(PyObject*) {
  return tuple_of(regard_backend_count(), [](int32_t backend) {
    regard_backend_info info{sizeof(info)};
    check(regard_describe_backend(backend, &info));
    std::string device(device_types[info.device.type]);
    if (info.device.type != REGARD_DEVICE_CPU) device.append(":").append(std::to_string(info.device.index));
    return build("ssssN", info.name, states[info.state], info.state == REGARD_ABLE ? device.c_str() : nullptr,
                 info.detail, PyBool_FromLong(info.experimental));
  });
}

Object check_options(PyObject* options) {
  regard_problem problem{};
  read_options(options, problem);
  return build("");
}

Object raise_pending_error(PyObject*) {
  for (int index = 0; index < most_gpus; ++index) {
    for (const int type : {REGARD_DEVICE_CUDA, REGARD_DEVICE_HIP})
      check(regard_take_pending_error({type, index}));
  }
  return build("");
}

Object table() {
  constexpr const char* holders[] = {"problem", "outputs", "gradients"};
  constexpr const char* kinds[] = {"tensor", "flag", "real", "integer", "layout", "align", "text", "origin"};
  constexpr const char* types[] = {"floats",  "as_q",  "as_q_or_float32", "float32",
                                   "indices", "int64", "boolean"};
  constexpr const char* forms[] = {"exact", "tokens", "rows", "broadcast", "optional_batch"};
  return tuple_of(std::size(arguments), [&](Py_ssize_t row) {
    const Argument &argument = arguments[row], &primal = primal_of(argument);
    return build("sssNssss", argument.name.data(), holders[int(argument.holder)], kinds[int(argument.kind)],
                 PyBool_FromLong(argument.flag != Argument::no_flag), types[int(primal.types)],
                 forms[int(primal.form)], std::string(primal.axes).c_str(), argument.gradient_of.data());
  });
}

// Turns C++'s exceptions back into Python's.
template <Object (*function)(PyObject*)>
PyObject* entry(PyObject*, PyObject* given) {
  try {
    return function(given).release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

Object create_module(PyObject*) {
  static PyMethodDef methods[] = {
      {"run", entry<run>, METH_VARARGS},
      {"plan", entry<plan>, METH_VARARGS},
      {"judge", entry<judge>, METH_VARARGS},
      {"describe_backends", entry<describe_backends>, METH_NOARGS},
      {"check_options", entry<check_options>, METH_O},
      {"raise_pending_error", entry<raise_pending_error>, METH_NOARGS,
       "Raises the error of a bad index value that a GPU has met."},
      {},
  };
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "regard._native", nullptr, -1, methods};
  Object created = own(PyModule_Create(&definition));
  const char* meaning = "A legal call that the named back end, or this build of Regard, cannot run.";
  unsupported =
      checked(PyErr_NewExceptionWithDoc("regard.Unsupported", meaning, PyExc_RuntimeError, nullptr));
  checked(PyModule_AddObjectRef(created.get(), "Unsupported", unsupported));
  checked(PyModule_AddObjectRef(created.get(), "table", table().get()));
  checked(PyModule_AddStringConstant(created.get(), "version", regard_version()));
  return created;
}

}  // namespace
}  // namespace regard::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python asks for this name
PyMODINIT_FUNC PyInit__native() {
  return regard::python::entry<regard::python::create_module>(nullptr, nullptr);
}
