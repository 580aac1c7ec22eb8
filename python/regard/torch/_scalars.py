"""The drop-ins' peers take a tensor of one element wherever they take a number."""

from typing import Any

from torch import Tensor

_USUAL_TYPES = frozenset((type(None), bool, int, float))  # far quicker to test for than Tensor


def plain(value: Any) -> Any:
    """Such a tensor's number. Anything else stays, so that a learned tensor is refused by its name."""
    if type(value) in _USUAL_TYPES or not isinstance(value, Tensor):
        return value
    return value.item() if value.numel() == 1 and not value.requires_grad else value
