"""Checks of a cache's index tensors, with the library's own rule for bad ones.

On the CPU, and with REGARD_CHECK, a bad value is an error at once. Otherwise the host cannot see it without
waiting. The caller then hands the library a value that it refuses in turn, with NaN and a later error.
"""

import torch
from torch import Tensor

from regard._arguments import environment_flag


def require_within(name: str, value: int, high: int, why: str) -> None:
    if value < 0 or value > high:
        raise ValueError(f"{name} holds {value}; it must be from 0 to {high}, {why}")


def within(name: str, values: Tensor, high: int, why: str) -> Tensor:
    """Which values are from 0 to `high`."""
    if values.is_cpu or environment_flag("REGARD_CHECK"):
        check = torch.ops.regard.within if torch.compiler.is_compiling() else _check
        valid: Tensor = check(name, values, high, why)
        return valid
    return values.clamp(0, high) == values


def _check(name: str, values: Tensor, high: int, why: str) -> Tensor:
    valid = (values.clamp(0, high) == values).contiguous()
    if not (values.is_cuda and torch.cuda.is_current_stream_capturing()) and not valid.all():
        require_within(name, int(values[~valid][0]), high, why)
    return valid


# In a compiled graph, whatever uses the result runs after the check.
torch.library.define("regard::within", "(str name, Tensor values, SymInt high, str why) -> Tensor")
torch.library.impl("regard::within", "default", _check)
torch.library.register_fake(
    "regard::within", lambda name, values, high, why: values.new_empty(values.shape, dtype=torch.bool)
)
