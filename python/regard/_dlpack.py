"""Where the data of a NumPy or DLPack array lies, and how to make more arrays like it."""

import ctypes
import sys
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, py_object
from importlib import import_module
from typing import Any, NamedTuple

from regard._frameworks import require
from regard._tensors import ALIGNMENT, Spec, dense_strides

_DEVICE_TYPES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}  # with pinned and managed
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DEFAULT_STREAMS = {"cuda": 1, "hip": 0}
# By a capsule's name, where the DLTensor lies in it.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_uint64, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Memory(NamedTuple):
    address: int
    device: tuple[str, int]
    spec: Spec
    owner: object
    """Keeps the data alive."""


def memory_of(name: str, array: Any, stream: int = 0) -> Memory:
    """On a GPU, work that is then put on `stream` finds the array's data complete."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(array, numpy.ndarray):  # whose DLPack has no bfloat16
        return _numpy_memory(name, array)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} has type {type(array).__name__}; it must be a NumPy or DLPack array")
    device = _device(name, array)
    capsule = _export(array, None if device[0] == "cpu" else stream or _DEFAULT_STREAMS[device[0]])
    kind = _capsule_name(capsule)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, kind) + _TENSOR_OFFSETS[kind])
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else dense_strides(shape)
    address = tensor.data + tensor.byte_offset
    return Memory(address, device, Spec(_type_name(tensor), shape, strides, address % ALIGNMENT), capsule)


def allocate(like: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """An array from the library of `like`, on its device. For a library that makes none, one of NumPy's."""
    library = _library_of(like)
    if library is None or library.__name__ == "numpy":
        return _allocate_on_host(like, dtype, shape)
    element = getattr(library, dtype, dtype)
    if library.__name__ == "cupy":  # whose `empty` takes no device
        with like.device:
            return library.empty(shape, dtype=element)
    return library.empty(shape, dtype=element, device=like.device)


def _library_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    packages = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__)
    return next((package for package in packages if hasattr(package, "from_dlpack")), None)


def _allocate_on_host(like: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    if _device("q", like)[0] != "cpu":
        raise TypeError(f"q has type {type(like).__name__}, whose library cannot allocate results on a GPU")
    require("numpy", "regard.forward")
    if dtype == "bfloat16":
        require("ml_dtypes", "a NumPy array of bfloat16")
        import_module("ml_dtypes")  # which teaches NumPy the type
    return import_module("numpy").empty(shape, dtype)


def _numpy_memory(name: str, array: Any) -> Memory:
    if not array.dtype.isnative:
        raise TypeError(f"{name} has type {array.dtype}; it must have this machine's byte order")
    size = max(array.itemsize, 1)
    if any(stride % size for stride, length in zip(array.strides, array.shape, strict=True) if length > 1):
        raise ValueError(f"{name} has strides of {array.strides} bytes; they must be multiples of {size}")
    strides, address = tuple(stride // size for stride in array.strides), array.ctypes.data
    spec = Spec(array.dtype.name, array.shape, strides, address % ALIGNMENT)
    return Memory(address, ("cpu", 0), spec, array)


def _device(name: str, array: Any) -> tuple[str, int]:
    kind, index = array.__dlpack_device__()
    if kind not in _DEVICE_TYPES:
        raise ValueError(f"{name} is on DLPack device type {kind}; Regard runs on the CPU, CUDA and ROCm")
    return ("cpu", 0) if _DEVICE_TYPES[kind] == "cpu" else (_DEVICE_TYPES[kind], index)


def _export(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a library from before DLPack 1.0
        return array.__dlpack__(stream=stream)


def _type_name(tensor: _DLTensor) -> str:
    kind = _TYPE_CODES.get(tensor.type_code, f"DLPack code {tensor.type_code} of width ")
    name = "bool" if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}"
    return name if tensor.lanes == 1 else f"{name}x{tensor.lanes}"
