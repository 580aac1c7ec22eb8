"""Ranks that disagree would hang in a collective, so they compare their arguments first."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from regard._native import Unsupported

_REFUSALS = (TypeError, ValueError, NotImplementedError, Unsupported)


def place_in(group: ProcessGroup | None) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"group does not contain this process, whose global rank is {dist.get_rank()}")
    return rank, dist.get_world_size(group)


@contextmanager
def agreeing(group: ProcessGroup | None) -> Iterator[dict[str, Any]]:
    """Gives a dict to fill with arguments. If they differ, or if a rank refuses its own, all ranks raise."""
    arguments: dict[str, Any] = {}
    try:
        yield arguments
    except _REFUSALS as error:
        _gather(group, (next(kind for kind in _REFUSALS if isinstance(error, kind)), str(error)))
        raise
    reports = _gather(group, {name: _describe(value) for name, value in arguments.items()})
    for rank, report in enumerate(reports):
        if isinstance(report, tuple):
            raise report[0](f"on rank {rank}, {report[1]}")
    for rank, report in enumerate(reports):
        for name in reports[0] | report:
            if (first := reports[0].get(name)) != report.get(name):
                raise ValueError(f"{name} is {first} on rank 0, but {report.get(name)} on rank {rank}")


def _gather(group: ProcessGroup | None, report: object) -> list[Any]:
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, report, group)
    return reports


def _describe(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    # A rank that skipped backward would leave the others waiting there.
    learning = " with a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
    return f"{value.device.type} {str(value.dtype).removeprefix('torch.')} {list(value.shape)}{learning}"
