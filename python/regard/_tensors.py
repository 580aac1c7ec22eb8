"""The tensors of a call, described without their data or a framework. Their names are those of regard.h."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from regard import _abi
from regard._options import choice

INPUTS = (
    *("q", "k", "v", "mask", "bias", "alibi_slopes", "sinks", "rng_state"),
    *("seqlens_q", "seqlens_kv", "cu_seqlens_q", "cu_seqlens_kv"),
    *("segment_ids_q", "segment_ids_kv", "segment_pos_q", "segment_pos_kv", "page_table"),
)
GRADIENTS = {"dq": "q", "dk": "k", "dv": "v", "dbias": "bias", "dsinks": "sinks"}

ALIGNMENT = 16
"""The most that any back end asks of an address or a stride, in bytes."""


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    misalignment: int = 0
    """The first element's address, modulo `ALIGNMENT`."""

    def store(self, name: str, tensor: _abi.Tensor) -> None:
        rank = len(self.shape)
        if self.dtype not in _abi.DTYPES:
            raise TypeError(
                f"{name} has type {self.dtype}; Regard takes float32, float16 or bfloat16 for data, "
                "int32 or int64 for indices, and bool for a mask"
            )
        if rank > _abi.MAX_RANK:
            raise ValueError(f"{name} has shape {list(self.shape)}; it may have {_abi.MAX_RANK} axes at most")
        tensor.data, tensor.dtype, tensor.rank = self.misalignment, _abi.DTYPES[self.dtype], rank
        tensor.shape[:rank], tensor.strides[:rank] = self.shape, self.strides


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps. The last axis is innermost, and the others nest as those of `like` do.

    Sizes may be symbolic and even unknown, so this only multiplies them.
    """
    order = list(range(len(shape)))
    if like is not None:
        places = [axis for axis in order[:-1] if like[axis] != 0]  # a broadcast axis keeps its place
        for place, axis in zip(places, sorted(places, key=lambda axis: -abs(like[axis])), strict=True):
            order[place] = axis
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def result_spec(name: str, layout: str, inputs: Mapping[str, Spec]) -> Spec:
    """How to allocate `out`, `lse`, `stats` or a gradient."""
    if name in GRADIENTS:
        source = inputs[GRADIENTS[name]]
        return Spec(source.dtype, source.shape, dense_strides(source.shape, source.strides))
    _check_ranks(layout, inputs)
    q = inputs["q"]
    if name == "out":
        shape = (*q.shape[:-1], inputs["v"].shape[-1])
        return Spec(q.dtype, shape, dense_strides(shape, q.strides))
    rows = tuple(q.shape[layout.index(axis)] for axis in lse_axes(layout))
    shape = rows if name == "lse" else (*rows, 2)
    return Spec("float32", shape, dense_strides(shape))


def require_one_device(devices: Mapping[str, object]) -> None:
    """`devices` has that of each tensor."""
    for name, device in devices.items():
        if device != devices["q"]:
            raise ValueError(f"{name} is on {device} and q on {devices['q']}; all must be on one device")


def lse_axes(layout: str) -> str:
    return "ht" if layout == "thd" else "bhs"


def _check_ranks(layout: str, inputs: Mapping[str, Spec]) -> None:
    """Only what the results' shapes rest on. The library checks the rest."""
    choice("layout", layout, _abi.LAYOUTS)
    for name in "qkv":
        if name not in inputs:
            raise TypeError(f"{name} is None; it must be a tensor")
        shape = inputs[name].shape
        if len(shape) != len(layout) and (name == "q" or not shape):
            raise ValueError(f"{name} has shape {list(shape)}; layout {layout!r} needs {len(layout)} axes")
