"""Runs the library on PyTorch's plain tensors, below autograd and the dispatcher."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from regard._arguments import RESULT_TYPES, Options
from regard._native import run
from regard.torch._private import allocator_for, profiled

Tensors = dict[str, Tensor]
Names = tuple[str, ...]

_DTYPES = tuple(getattr(torch, name) for name in RESULT_TYPES)
_EVENTS = {name: f"regard::attention_{name}" for name in ("backward", "tangent", "second")}
_EVENTS["forward"] = "regard::attention"


def launch(
    operation: str,
    options: Options,
    tensors: Tensors,
    results: Names,
    work_lists: dict[Any, Any] | None = None,
) -> tuple[Tensor, ...]:
    """Runs one operation and returns the named results. `work_lists` keeps workspaces for a `WorkList`."""
    allocate, threads = allocator_for(tensors["q"]), get_num_threads()
    with profiled(_EVENTS[operation]):
        return run(operation, options, tensors, results, allocate, _DTYPES, threads, None, work_lists)


def shares_storage(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    """Whether any of `others` is a view of the same allocation."""
    storage = tensor.untyped_storage()
    return any(other.untyped_storage() is storage for other in others)


def result_type(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
