"""regard.h in ctypes: its structs, its constants, and its statuses as exceptions."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, ClassVar

import regard
from regard._native import Unsupported as Unsupported

MAX_RANK = 4
DTYPES = {"float32": 1, "float16": 2, "bfloat16": 3, "int32": 4, "int64": 5, "bool": 6}
DEVICE_TYPES = ("cpu", "cuda", "hip")
LAYOUTS = ("bshd", "bhsd", "sbhd", "thd")
ALIGNS = (None, "top_left", "bottom_right")
ALIGN_SHIFT = 3
STATES = ("chosen", "able", "refused", "not built", "no device")

_ERRORS = {1: ValueError, 2: TypeError, 3: Unsupported, 4: MemoryError}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int32, "dtype rank"),
        *_fields(c_int64 * MAX_RANK, "shape strides"),
    )


class Device(Structure):
    _fields_ = _fields(c_int32, "type index")


class Sized(Structure):
    """A struct that begins with its own size."""

    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (("struct_size", c_size_t),)

    def __init__(self) -> None:
        super().__init__(ctypes.sizeof(self))


class Problem(Sized):
    _fields_ = (
        ("device", Device),
        *_fields(c_int32, "layout align"),
        *_fields(Tensor, "q k v"),
        *_fields(c_bool, "causal deterministic has_scale has_softcap has_window_left has_window_right"),
        *_fields(c_double, "scale softcap"),
        *_fields(c_int64, "window_left window_right shift"),
        *_fields(Tensor, "mask bias alibi_slopes sinks seqlens_q seqlens_kv cu_seqlens_q cu_seqlens_kv"),
        *_fields(Tensor, "segment_ids_q segment_ids_kv segment_pos_q segment_pos_kv page_table"),
        *_fields(c_int64, "max_seqlen_q max_seqlen_kv"),
        ("dropout_p", c_double),
        *_fields(c_uint64, "dropout_seed dropout_offset"),
        ("rng_state", Tensor),
        ("dropout_origin", c_int64 * 4),
        ("backend", c_void_p),
        ("partial_keys", c_bool),
    )


class Outputs(Sized):
    _fields_ = _fields(Tensor, "out lse stats")


class Gradients(Sized):
    _fields_ = _fields(Tensor, "dout dlse dq dk dv dbias dsinks")


class Execution(Sized):
    _fields_ = (*_fields(c_void_p, "stream workspace"), ("workspace_bytes", c_size_t), ("threads", c_int64))


class Plan(Sized):
    _fields_ = (("workspace_bytes", c_size_t), ("backend", c_char * 32), ("kernel", c_char * 128))


class Verdict(Sized):
    _fields_ = (("state", c_int32), ("backend", c_char * 32), ("code", c_char * 28), ("reason", c_char * 256))


class BackendInfo(Sized):
    _fields_ = (
        ("state", c_int32),
        ("device", Device),
        ("experimental", c_bool),
        ("name", c_char * 35),
        *_fields(c_char * 256, "detail variants"),
    )


def native_file(pattern: str) -> Path:
    """A file that CMake put in the package, whose folders may be several in an editable install."""
    for folder in regard.__path__:
        for path in Path(folder).glob(pattern):
            return path
    raise ImportError(f"{regard.__path__[0]} has no {pattern}; build and install Regard with `pip install .`")


def _load() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(native_file("lib/libregard.so*")))
    loaded.regard_version.restype = loaded.regard_last_error.restype = ctypes.c_char_p
    loaded.regard_forward.argtypes = [c_void_p] * 3
    loaded.regard_backward.argtypes = loaded.regard_get_plan.argtypes = [c_void_p] * 4
    loaded.regard_explain.argtypes = [c_void_p, c_void_p, c_void_p, c_int32, c_void_p]
    loaded.regard_describe_backend.argtypes = [c_int32, c_void_p]
    return loaded


library = _load()


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, RuntimeError)(library.regard_last_error().decode(errors="replace"))
