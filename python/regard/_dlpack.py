"""Exports NumPy and DLPack arrays to the native module, and allocates results with an array's own library."""

import sys
from importlib import import_module
from typing import Any

from regard._frameworks import require
from regard._shapes import Spec

# DLPack's number for the default stream, by its device type: CUDA, CUDA managed memory and ROCm.
_DEFAULT_STREAMS = {2: 1, 13: 1, 10: 0}


def export(name: str, array: Any, stream: int, written: bool = False) -> object:
    """A `Spec` or a capsule. On a GPU, work that is then put on `stream` finds the array's data complete."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(array, numpy.generic):  # a scalar, such as the result of `max()`
        array = numpy.asarray(array)
    if numpy and isinstance(array, numpy.ndarray):  # NumPy's DLPack export refuses bfloat16 and e4m3
        if written and not array.flags.writeable:
            raise ValueError(f"{name} is read-only, but this call writes it")
        return _numpy_spec(name, array)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} has type {type(array).__name__}; it must be a NumPy or DLPack array")
    # PyTorch has lazily negated tensors, and zero tensors with no memory. DLPack describes neither correctly.
    is_lazy = (
        hasattr(array, "is_neg")
        and array.numel()
        and (array.is_neg() or array.data_ptr() == array.storage_offset() * array.itemsize)
    )
    is_jax = hasattr(array, "block_until_ready")
    if written and (is_lazy or is_jax):
        raise TypeError(f"{name} has type {type(array).__name__}, whose memory cannot be written in place")
    if is_lazy:
        array = array.clone()
    default = _DEFAULT_STREAMS.get(array.__dlpack_device__()[0])
    if default is not None and is_jax:
        raise TypeError(f"{name} is a JAX array on a GPU, whose streams are hidden; use regard.jax.attention")
    return array.__dlpack__(stream=None if default is None else stream or default, max_version=(1, 0))


def allocate(like: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """An empty array from the library of `like`, on its device. If that library makes none, NumPy does."""
    library = _library_of(like)
    if library is None or library.__name__ == "numpy":
        return _allocate_on_host(like, dtype, shape)
    element = getattr(library, dtype, dtype)
    if library.__name__ == "cupy":  # CuPy's `empty` has no `device` argument
        with like.device:
            return library.empty(shape, dtype=element)
    return library.empty(shape, dtype=element, device=like.device)


def _library_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    packages = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__)
    return next((package for package in packages if hasattr(package, "from_dlpack")), None)


def _allocate_on_host(like: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    if like.__dlpack_device__()[0] in _DEFAULT_STREAMS:
        raise TypeError(f"q has type {type(like).__name__}, whose library cannot allocate results on a GPU")
    require("numpy", "regard.forward")
    if dtype == "bfloat16":
        require("ml_dtypes", "a NumPy array of bfloat16")
        import_module("ml_dtypes")  # importing it registers bfloat16 with NumPy
    return import_module("numpy").empty(shape, dtype)


def _numpy_spec(name: str, array: Any) -> Spec:
    if not array.dtype.isnative:
        raise TypeError(f"{name} has type {array.dtype}; it must have this machine's byte order")
    size = max(array.itemsize, 1)
    if any(stride % size for stride, length in zip(array.strides, array.shape, strict=True) if length > 1):
        raise ValueError(f"{name} has strides of {array.strides} bytes; they must be multiples of {size}")
    strides = tuple(stride // size for stride in array.strides)
    return Spec(array.dtype.name, array.shape, strides, address=array.ctypes.data, owner=array)
