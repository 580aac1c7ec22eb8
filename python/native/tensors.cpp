// Where an array's data lies.
#include <dlpack/dlpack.h>

#include "call.hpp"

namespace regard::python {
namespace {

void require_version(const char* name, DLPackVersion version) {
  if (version.major == DLPACK_MAJOR_VERSION) return;
  raise(PyExc_TypeError, "%s comes as DLPack %u.%u; Regard reads version 1", name, version.major,
        version.minor);
}

const DLPackExchangeAPI& exchange_table(const char* name, PyObject* array) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const Object capsule = own(PyObject_GetAttr(reinterpret_cast<PyObject*>(Py_TYPE(array)), attribute));
  auto* table =
      static_cast<DLPackExchangeAPI*>(checked(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api")));
  require_version(name, table->header.version);
  return *table;
}

DLTensor borrow(const char* name, PyObject* array) {
  if (!PyCapsule_CheckExact(array)) {
    DLTensor tensor;
    if (exchange_table(name, array).dltensor_from_py_object_no_sync(array, &tensor) != 0) throw Raised{};
    return tensor;
  }
  const char* kind = PyCapsule_GetName(array);
  // DLPack 1 lets a library answer with the capsule that has no version, as JAX does.
  if (PyCapsule_IsValid(array, "dltensor") != 0)
    return *static_cast<DLTensor*>(PyCapsule_GetPointer(array, kind));
  auto* managed =
      static_cast<DLManagedTensorVersioned*>(checked(PyCapsule_GetPointer(array, "dltensor_versioned")));
  require_version(name, managed->version);
  return managed->dl_tensor;
}

std::string dtype_name(DLDataType type) {
  constexpr const char* codes[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  std::string name = type.code < std::size(codes) ? codes[type.code] : "float";
  if (type.code != kDLBool || type.bits != 8) name += std::to_string(type.bits);
  return type.lanes == 1 ? name : name + "x" + std::to_string(type.lanes);
}

regard_device device_of(const char* name, DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost) return {REGARD_DEVICE_CPU, 0};
  if (type == kDLCUDA || type == kDLCUDAManaged) return {REGARD_DEVICE_CUDA, device.device_id};
  if (type == kDLROCM) return {REGARD_DEVICE_HIP, device.device_id};
  raise(PyExc_ValueError, "%s is on DLPack device type %d; Regard runs on the CPU, CUDA and ROCm", name,
        type);
}

// All but the shape and the strides.
regard_tensor begin_tensor(const char* name, void* data, const char* dtype, Py_ssize_t rank) {
  const auto* found = std::ranges::find(dtypes, dtype);
  if (found == std::end(dtypes)) {
    raise(PyExc_TypeError,
          "%s has type %s; Regard takes float32, float16 or bfloat16 for data, "
          "int32 or int64 for indices, and bool for a mask",
          name, dtype);
  }
  if (rank > REGARD_MAX_RANK) {
    raise(PyExc_ValueError, "%s has shape of %zd axes; it may have %d at most", name, rank, REGARD_MAX_RANK);
  }
  return {data, static_cast<regard_dtype>(found - dtypes), static_cast<int32_t>(rank)};
}

regard_device read_spec(const char* name, PyObject* spec, regard_tensor& tensor) {
  const char* dtype;
  PyObject *shape, *strides, *type, *address, *owner;
  int index;
  checked(PyArg_ParseTuple(spec, "sOO(Oi)OO", &dtype, &shape, &strides, &type, &index, &address, &owner));
  tensor = begin_tensor(name, checked(PyLong_AsVoidPtr(address)), dtype, checked(PyTuple_Size(shape)));
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = checked(PyLong_AsLongLong(PyTuple_GetItem(shape, axis)));
    tensor.strides[axis] = checked(PyLong_AsLongLong(checked(PyTuple_GetItem(strides, axis))));
  }
  return {choice("device", type, device_types), index};
}

}  // namespace

regard_device read_tensor(const char* name, PyObject* array, regard_tensor& tensor) {
  if (PyTuple_Check(array)) return read_spec(name, array, tensor);
  const DLTensor given = borrow(name, array);
  void* data = static_cast<char*>(given.data) + given.byte_offset;
  tensor = begin_tensor(name, data, dtype_name(given.dtype).c_str(), given.ndim);
  std::copy_n(given.shape, tensor.rank, tensor.shape);
  if (given.strides == nullptr) make_dense(tensor);
  if (given.strides != nullptr) std::copy_n(given.strides, tensor.rank, tensor.strides);
  return device_of(name, given.device);
}

void* current_stream(PyObject* array, regard_device device) {
  void* stream = nullptr;
  if (device.type == REGARD_DEVICE_CPU) return stream;
  const DLDeviceType type = device.type == REGARD_DEVICE_HIP ? kDLROCM : kDLCUDA;
  if (exchange_table("q", array).current_work_stream(type, device.index, &stream) != 0) throw Raised{};
  return stream;
}

void make_dense(regard_tensor& tensor) {
  int order[] = {0, 1, 2, 3};
  const auto depth = [&](int place) {
    return std::pair(-std::abs(tensor.strides[order[place]]), order[place]);
  };
  for (int inner = 1; inner < tensor.rank - 1; ++inner) {
    for (int outer = 0; outer < inner; ++outer) {
      const bool broadcast = tensor.strides[outer] == 0 || tensor.strides[inner] == 0;  // it keeps its place
      if (!broadcast && depth(inner) < depth(outer)) std::swap(order[outer], order[inner]);
    }
  }
  uint64_t step = 1;  // unsigned, since it may wrap for a shape that the library will refuse
  for (int place = tensor.rank - 1; place >= 0; --place) {
    tensor.strides[order[place]] = static_cast<int64_t>(step);
    step *= tensor.shape[order[place]];
  }
}

}  // namespace regard::python
