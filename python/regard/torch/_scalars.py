"""Python's own numbers, from the other types in which callers give them."""

from numbers import Integral, Real
from typing import Any, TypeGuard

import torch
from torch import Tensor

from regard._arguments import ARGUMENTS, Options, saturated

_USUAL_TYPES = frozenset((type(None), bool, int, float))  # far quicker to test for than Tensor


def plain(value: Any) -> Any:
    """The number in a one-element tensor, which the drop-ins' peers take wherever they take a number.

    Any other value is returned as it is. So is a tensor that requires a gradient, which is then refused.
    """
    if type(value) in _USUAL_TYPES or not isinstance(value, Tensor):
        return value
    return value.item() if value.numel() == 1 and not value.requires_grad else value


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, (int, Integral, torch.SymInt))  # int is far quicker to test for than Integral


def with_plain_numbers(options: Options) -> Options:
    """The options with each number as the library reads it. Values of a wrong type are left to be refused."""
    return {name: _as_read(name, value) for name, value in options.items()}


def _as_read(name: str, value: Any) -> Any:
    if value is None:
        return None
    kind, value = ARGUMENTS[name].kind, value.item() if _is_numpy_scalar(value) else value
    if kind == "integer" and isinstance(value, Integral):
        return saturated(value)
    return float(value) if kind == "real" and isinstance(value, Real) else value


def _is_numpy_scalar(value: Any) -> bool:
    if type(value).__name__ == "ndarray":  # as which Dynamo traces a scalar
        return torch.compiler.is_dynamo_compiling() and value.ndim == 0
    return type(value).__module__ == "numpy" and hasattr(value, "item")
