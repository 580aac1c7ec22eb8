// Reads a Python array's address, type, shape, strides and device, through DLPack or from a `Spec`.
#pragma once

#include <dlpack/dlpack.h>

#include "python.hpp"
#include "semantics/description.hpp"

namespace regard::python {

// Gives a tensor strides with no gaps. The last axis becomes innermost, a broadcast axis keeps its place, and
// the others nest as they did.
inline void make_dense(regard_tensor& tensor) {
  int order[] = {0, 1, 2, 3};
  const auto depth = [&](int axis) { return std::pair(-std::abs(tensor.strides[axis]), axis); };
  for (int inner = 1; inner < tensor.rank - 1; ++inner) {
    for (int outer = 0; outer < inner; ++outer) {
      const bool broadcast = tensor.strides[outer] == 0 || tensor.strides[inner] == 0;
      if (!broadcast && depth(order[inner]) < depth(order[outer])) std::swap(order[outer], order[inner]);
    }
  }
  uint64_t step = 1;  // unsigned, since it may wrap for a shape that the library will refuse
  for (int place = tensor.rank - 1; place >= 0; --place) {
    tensor.strides[order[place]] = static_cast<int64_t>(step);
    step *= tensor.shape[order[place]];
  }
}

// The addresses of a valid tensor's first byte, and of the one after its last.
inline std::pair<intptr_t, intptr_t> bytes_of(const regard_tensor& tensor) {
  const int64_t size = size_of(static_cast<DType>(tensor.dtype));
  const auto address = reinterpret_cast<intptr_t>(tensor.data);
  std::pair<intptr_t, intptr_t> range{address, address + size};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {};
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size;
    (reach < 0 ? range.first : range.second) += reach;
  }
  return range;
}

// The DLPack struct in a capsule. Each begins with its version, which is checked first.
template <class Struct>
const Struct& open_capsule(const char* name, PyObject* capsule, const char* kind) {
  const auto* version = static_cast<DLPackVersion*>(checked(PyCapsule_GetPointer(capsule, kind)));
  if (version->major == DLPACK_MAJOR_VERSION) return *reinterpret_cast<const Struct*>(version);
  raise(PyExc_TypeError, "%s comes as DLPack %u; Regard reads version 1", name, version->major);
}

inline const DLPackExchangeAPI& exchange_table(const char* name, PyObject* array) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const Object capsule = own(PyObject_GetAttr(reinterpret_cast<PyObject*>(Py_TYPE(array)), attribute));
  return open_capsule<DLPackExchangeAPI>(name, capsule.get(), "dlpack_exchange_api");
}

inline DLTensor borrow(const char* name, PyObject* array, bool written) {
  if (DLTensor tensor; !PyCapsule_CheckExact(array)) {
    if (exchange_table(name, array).dltensor_from_py_object_no_sync(array, &tensor) == 0) return tensor;
    PyErr_Clear();
    raise(PyExc_TypeError, "%s must be a dense tensor with storage, not a sparse or nested one", name);
  }
  // JAX exports only the capsule from before DLPack 1, whatever version is asked for.
  if (PyCapsule_IsValid(array, "dltensor"))
    return *static_cast<DLTensor*>(PyCapsule_GetPointer(array, "dltensor"));
  const auto& managed = open_capsule<DLManagedTensorVersioned>(name, array, "dltensor_versioned");
  if (written && (managed.flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0)
    raise(PyExc_ValueError, "%s is read-only, but this call writes it", name);
  return managed.dl_tensor;
}

[[noreturn]] inline void refuse_type(const char* name, const std::string& type) {
  const char* allowed =
      "float32, float16, bfloat16 or float8_e4m3fn for data, int32 or int64 for indices, and bool for a mask";
  raise(PyExc_TypeError, "%s has type %s; Regard takes %s", name, type.c_str(), allowed);
}

inline regard_dtype dtype_of(const char* name, DLDataType type) {
  constexpr std::pair<int, int> taken[] = {{kDLFloat, 32}, {kDLFloat, 16}, {kDLBfloat, 16},      {kDLInt, 32},
                                           {kDLInt, 64},   {kDLBool, 8},   {kDLFloat8_e4m3fn, 8}};
  const auto* found = std::ranges::find(taken, std::pair<int, int>(type.code, type.bits));
  if (found != std::end(taken) && type.lanes == 1) return REGARD_FLOAT32 + (found - taken);
  if (type.code == kDLFloat8_e4m3fnuz) refuse_type(name, "float8_e4m3fnuz");
  if (type.code == kDLFloat8_e5m2) refuse_type(name, "float8_e5m2");
  constexpr const char* codes[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const std::string lanes = type.lanes == 1 ? "" : std::to_string(type.lanes).insert(0, 1, 'x');
  refuse_type(
      name, (type.code < std::size(codes) ? codes[type.code] : "float") + std::to_string(type.bits) + lanes);
}

// A tensor whose shape and strides the caller still has to fill in.
inline regard_tensor begin_tensor(const char* name, void* data, regard_dtype dtype, int rank) {
  if (rank > REGARD_MAX_RANK) raise(PyExc_ValueError, "%s has %d axes; it may have 4 at most", name, rank);
  return {data, dtype, rank};
}

inline regard_device read_spec(const char* name, PyObject* spec, regard_tensor& tensor) {
  const char* dtype;
  PyObject *shape, *strides, *type, *address, *owner;
  int index;
  checked(PyArg_ParseTuple(spec, "sOO(Oi)OO", &dtype, &shape, &strides, &type, &index, &address, &owner));
  const auto* found = std::ranges::find(dtype_names, std::string_view(dtype));
  if (found == std::end(dtype_names)) refuse_type(name, dtype);
  tensor = begin_tensor(name, checked(PyLong_AsVoidPtr(address)), found - dtype_names,
                        checked(PyTuple_Size(shape)));
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = checked(PyLong_AsLongLong(PyTuple_GetItem(shape, axis)));
    tensor.strides[axis] = checked(PyLong_AsLongLong(checked(PyTuple_GetItem(strides, axis))));
  }
  return {choice("device", type, device_type_names), index};
}

// `array` has DLPack's exchange table, or is a DLPack capsule or a `Spec`. The tensor borrows its memory.
inline regard_device read_tensor(const char* name, PyObject* array, regard_tensor& tensor,
                                 bool written = false) {
  if (PyTuple_Check(array)) return read_spec(name, array, tensor);
  const DLTensor given = borrow(name, array, written);
  void* data = static_cast<char*>(given.data) + given.byte_offset;
  tensor = begin_tensor(name, data, dtype_of(name, given.dtype), given.ndim);
  std::copy_n(given.shape, tensor.rank, tensor.shape);
  if (given.strides != nullptr) std::copy_n(given.strides, tensor.rank, tensor.strides);
  if (given.strides == nullptr) make_dense(tensor);
  const auto [type, index] = given.device;
  if (type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost) return {REGARD_DEVICE_CPU, 0};
  if (type == kDLCUDA || type == kDLCUDAManaged) return {REGARD_DEVICE_CUDA, index};
  if (type == kDLROCM) return {REGARD_DEVICE_HIP, index};
  raise(PyExc_ValueError, "%s is on DLPack device %d; Regard runs on the CPU, CUDA and ROCm", name, type);
}

// Reads each array of a dict into `tensor_named(name)`, which also tells whether the call writes it.
template <class Find>
regard_device read_tensors(PyObject* tensors, Find tensor_named) {
  regard_device shared{};
  PyObject *name, *array, *first = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(tensors, &place, &name, &array) != 0;) {
    const auto [tensor, written] = tensor_named(name);
    const auto [type, index] = read_tensor(text_of(name), array, *tensor, written);
    if (first == nullptr) first = name, shared = {type, index};
    if (type == shared.type && index == shared.index) continue;
    raise(PyExc_ValueError, "%U is on %s:%d and %U on %s:%d; all must be on one device", name,
          c_str(device_type_names[type]), index, first, c_str(device_type_names[shared.type]), shared.index);
  }
  return shared;
}

// The current stream of the framework that the dict's first array belongs to, or null on the CPU.
inline void* current_stream(PyObject* tensors, regard_device device) {
  void* stream = nullptr;
  PyObject* first = nullptr;
  if (Py_ssize_t place = 0;
      device.type == REGARD_DEVICE_CPU || !PyDict_Next(tensors, &place, nullptr, &first))
    return stream;
  const DLDeviceType type = device.type == REGARD_DEVICE_HIP ? kDLROCM : kDLCUDA;
  checked(exchange_table("an input", first).current_work_stream(type, device.index, &stream));
  return stream;
}

}  // namespace regard::python
