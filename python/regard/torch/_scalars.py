"""The drop-ins' peers take a tensor of one element wherever they take a number."""

from typing import Any

from torch import Tensor

_USUAL_TYPES = frozenset((type(None), bool, int, float))  # far quicker to test for than Tensor


def plain(value: Any) -> Any:
    """The number in a one-element tensor.

    Any other value is returned as it is. So is a tensor that requires a gradient, which is then refused.
    """
    if type(value) in _USUAL_TYPES or not isinstance(value, Tensor):
        return value
    return value.item() if value.numel() == 1 and not value.requires_grad else value
