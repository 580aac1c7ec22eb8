"""Runs the library on PyTorch's plain tensors, below autograd and the dispatcher."""

from typing import Any

import torch
from torch import Tensor

from regard._arguments import Options
from regard._native import run
from regard.torch._private import profiled

Tensors = dict[str, Tensor]
Names = tuple[str, ...]

_DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int32")}
_EVENTS = {name: f"regard::attention_{name}" for name in ("backward", "tangent", "second")}
_EVENTS["forward"] = "regard::attention"


def launch(
    operation: str,
    options: Options,
    tensors: Tensors,
    results: Names,
    work_lists: dict[Any, Any] | None = None,
) -> tuple[Tensor, ...]:
    with profiled(_EVENTS[operation]):
        return run(operation, options, tensors, results, _allocate, torch.get_num_threads(), None, work_lists)


def result_type(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def _allocate(q: Tensor, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return q.new_empty_strided(shape, strides, dtype=_DTYPES[dtype])
