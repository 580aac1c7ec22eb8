"""The drop-ins' peers take a tensor of one element wherever they take a number."""

from typing import Any

from torch import Tensor


def plain(value: Any) -> Any:
    """Such a tensor's number. Anything else stays, so that a learned tensor is refused by its name."""
    if value is not None and isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        return value.item()
    return value
