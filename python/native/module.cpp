// regard._native: the C ABI for Python. _native.pyi describes its functions.
#include <array>
#include <unordered_map>
#include <utility>

#include "base/environment.hpp"
#include "call.hpp"
#include "semantics/append.hpp"

namespace regard::python {
namespace {

constexpr const char* states[] = {"chosen", "able", "refused", "not built", "no device"};
constexpr int most_plans = 256, most_gpus = 64;

PyObject* unsupported = nullptr;

void check(regard_status status) {
  if (status == REGARD_OK) return;
  PyObject* const types[] = {nullptr, PyExc_ValueError, PyExc_TypeError, unsupported, PyExc_MemoryError};
  raise(status <= REGARD_OUT_OF_MEMORY ? types[status] : PyExc_RuntimeError, "%s", regard_last_error());
}

// Calls the library with the GIL released: a CPU call is long, and a GPU launch blocks on a full queue.
template <class... Values>
void check_without_gil(regard_status (*function)(Values...), std::type_identity_t<Values>... values) {
  PyThreadState* thread = PyEval_SaveThread();
  const regard_status status = function(values...);
  PyEval_RestoreThread(thread);
  check(status);
}

struct Plan {
  std::unique_ptr<regard_opaque_plan, decltype(&regard_plan_destroy)> handle{nullptr, regard_plan_destroy};
  regard_plan description{sizeof(description)};
};

// The call's plan, from the cache or newly made. The pointer is shared, since another thread may evict the
// plan during a run. Each new plan evicts only the oldest, so the next one reuses memory that is mapped.
std::shared_ptr<Plan> plan_for(Call& call) {
  static std::unordered_map<size_t, std::shared_ptr<Plan>> plans;  // guarded by the GIL
  static size_t hashes[most_plans], made = 0;
  const size_t hash = call.hash();
  const auto found = plans.find(hash);
  if (found != plans.end() && regard_plan_fits(found->second->handle.get(), &call)) return found->second;
  regard_plan_handle handle = nullptr;
  check_without_gil(regard_plan_create, &call, &handle);
  auto plan = std::make_shared<Plan>();
  plan->handle.reset(handle);
  check(regard_plan_describe(handle, &plan->description));
  plans.erase(std::exchange(hashes[made++ % most_plans], hash));
  return plans[hash] = std::move(plan);
}

// A capsule that keeps a plan alive. `work_lists` is keyed by the plan's address, which must not be reused.
PyObject* holder_of(const std::shared_ptr<Plan>& plan) {
  return PyCapsule_New(new std::shared_ptr(plan), nullptr, [](PyObject* holder) {
    delete static_cast<std::shared_ptr<Plan>*>(PyCapsule_GetPointer(holder, nullptr));
  });
}

// `given` holds the four arguments of `Call`, and then: allocate, dtypes, threads, stream and work_lists.
Object run(PyObject* const* given) {
  PyObject *results = given[3], *stream = given[7], *work_lists = given[8];
  const auto allocate = [&](regard_tensor& tensor) {
    const auto sizes = [&](const int64_t* values) {
      return tuple_of(tensor.rank, [&](Py_ssize_t axis) { return own(PyLong_FromLongLong(values[axis])); });
    };
    PyObject* dtype = checked(PyTuple_GetItem(given[5], tensor.dtype - REGARD_FLOAT32));
    Object array = own(PyObject_CallFunctionObjArgs(given[4], sizes(tensor.shape).get(),
                                                    sizes(tensor.strides).get(), dtype, nullptr));
    read_tensor("a result", array.get(), tensor);
    return array;
  };
  Call call(given);
  auto plan = plan_for(call);  // refuses bad input before anything is allocated
  call.require_separate_out();
  Object arrays = tuple_of(PyTuple_Size(results), [&](Py_ssize_t place) {
    return allocate(call.tensor(argument_of(PyTuple_GetItem(results, place))));
  });
  if (stream != Py_None) plan = plan_for(call);  // a library with no exchange table picks its own strides
  void* queue =
      stream == Py_None ? current_stream(given[2], call.problem->device) : checked(PyLong_AsVoidPtr(stream));
  const Object key = work_lists == Py_None ? nullptr : build("KK", plan.get(), queue);
  PyObject* kept = key ? checked(PyDict_GetItemWithError(work_lists, key.get())) : nullptr;
  const size_t bytes = plan->description.workspace_bytes;
  regard_tensor words{nullptr, REGARD_INT32, 1, {static_cast<int64_t>(bytes + 3) / 4}, {1}};
  const Object workspace = bytes == 0 || kept != nullptr ? nullptr : allocate(words);
  if (kept != nullptr) read_tensor("a workspace", PyTuple_GetItem(kept, 0), words);
  const regard_execution execution{sizeof(execution),       queue,          words.data, bytes,
                                   PyLong_AsLong(given[6]), kept != nullptr};
  check_without_gil(regard_plan_run, plan->handle.get(), &call, checked(&execution));
  if (key && workspace)
    checked(PyDict_SetItem(work_lists, key.get(), build("ON", workspace.get(), holder_of(plan)).get()));
  return arrays;
}

Object plan(PyObject* const* given) {
  Call call(given);
  const regard_plan plan = plan_for(call)->description;
  return build("sssk", plan.backend, plan.kernel, plan.copies, plan.workspace_bytes);
}

Object judge(PyObject* const* given) {
  const Call call(given);
  return tuple_of(regard_backend_count(), [&](int32_t backend) {
    regard_verdict verdict{sizeof(verdict)};
    check(regard_explain(call.problem, call.outputs, call.gradients, backend, &verdict));
    return build("ssss", verdict.backend, states[verdict.state], verdict.code, verdict.reason);
  });
}

Object append(PyObject* const* given) {
  regard_append_call call{sizeof(call)};
  call.device = read_tensors(given[0], [&](PyObject* name) {
    const auto* row = std::ranges::find(append_tensors, std::string_view(text_of(name)), &AppendTensor::name);
    if (row == std::end(append_tensors))
      raise(PyExc_TypeError, "got an unexpected keyword argument %R", name);
    return std::pair(&(call.*row->field), row->written);
  });
  call.layout = choice("layout", given[1], layout_names);
  call.interleaved = checked(PyObject_IsTrue(given[2])) != 0;
  call.q_at_first_position = checked(PyObject_IsTrue(given[3])) != 0;
  const regard_execution execution{sizeof(execution), current_stream(given[0], call.device)};
  check_without_gil(regard_append, &call, &execution);
  return build("");
}

Object describe_backends(PyObject* const*) {
  return tuple_of(regard_backend_count(), [](int32_t backend) {
    regard_backend_info info{sizeof(info)};
    check(regard_describe_backend(backend, &info));
    std::string device(device_type_names[info.device.type]);
    if (info.device.type != REGARD_DEVICE_CPU) device.append(":").append(std::to_string(info.device.index));
    return build("ssssN", info.name, states[info.state], info.state == REGARD_ABLE ? device.c_str() : nullptr,
                 info.detail, PyBool_FromLong(info.experimental));
  });
}

Object check_options(PyObject* const* given) {
  regard_problem problem{};
  read_options(given[0], problem);
  return build("");
}

Object quick_environment_flag(PyObject* const* given) {
  return own(PyBool_FromLong(environment_flag(text_of(given[0]))));
}

Object raise_pending_error(PyObject* const*) {
  for (int index = 0; index < most_gpus; ++index) {
    check(regard_take_pending_error({REGARD_DEVICE_CUDA, index}));
    check(regard_take_pending_error({REGARD_DEVICE_HIP, index}));
  }
  return build("");
}

// The table of arguments, as the rows of `regard._arguments.Argument`.
Object table() {
  constexpr std::array holders{"problem", "outputs", "gradients", "tangents"};
  constexpr std::array kinds{"tensor", "flag", "real",   "integer",  "layout",
                             "align",  "text", "origin", "precision"};
  constexpr std::array types{"floats",  "as_q",    "as_q_or_e4m3", "as_k",   "as_q_or_float32",
                             "float32", "indices", "int64",        "boolean"};
  constexpr std::array forms{"exact", "tokens", "rows", "broadcast", "optional_batch"};
  return tuple_of(std::size(arguments), [&](Py_ssize_t row) {
    const Argument &argument = arguments[row], &primal = primal_of(argument);
    return build("sssNssss", c_str(argument.name), holders[int(argument.holder)], kinds[int(argument.kind)],
                 PyBool_FromLong(argument.flag != Argument::no_flag), types[int(primal.types)],
                 forms[int(primal.form)], std::string(primal.axes).c_str(), c_str(argument.primal));
  });
}

// Turns C++'s exceptions back into Python's.
template <Object (*function)(PyObject* const*), int count>
PyObject* entry(PyObject*, PyObject* const* given, Py_ssize_t given_count) try {
  if (given_count != count) raise(PyExc_TypeError, "got %zd arguments, and not %d", given_count, count);
  return function(given).release();
} catch (const Raised&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

template <auto function, int count>
const auto method = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry<function, count>));

Object create_module(PyObject* const*) {
  static PyMethodDef methods[] = {
      {"run", method<run, 9>, METH_FASTCALL},
      {"plan", method<plan, 4>, METH_FASTCALL},
      {"judge", method<judge, 4>, METH_FASTCALL},
      {"append", method<append, 4>, METH_FASTCALL},
      {"check_options", method<check_options, 1>, METH_FASTCALL},
      {"quick_environment_flag", method<quick_environment_flag, 1>, METH_FASTCALL},
      {"describe_backends", method<describe_backends, 0>, METH_FASTCALL},
      {"raise_pending_error", method<raise_pending_error, 0>, METH_FASTCALL},
      {}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "regard._native", nullptr, -1, methods};
  Object created = own(PyModule_Create(&definition));
  const char* doc = "A legal call that the named back end, or this build of Regard, cannot run.";
  unsupported = checked(PyErr_NewExceptionWithDoc("regard.Unsupported", doc, PyExc_RuntimeError, nullptr));
  checked(PyModule_AddObjectRef(created.get(), "Unsupported", unsupported));
  checked(PyModule_AddObjectRef(created.get(), "table", table().get()));
  checked(PyModule_AddStringConstant(created.get(), "version", regard_version()));
  return created;
}

}  // namespace
}  // namespace regard::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python asks for this name
PyMODINIT_FUNC PyInit__native() {
  return regard::python::entry<regard::python::create_module, 0>(nullptr, nullptr, 0);
}
