"""Regard for PyTorch."""

from regard._frameworks import require

require("torch", __name__)

from regard.torch import _extensions  # noqa: F401
from regard.torch._append import append
from regard.torch._attention import attention, explain
from regard.torch._dropout import dropout_mask
from regard.torch._inference import WorkList
from regard.torch._merge import merge
from regard.torch._patch import patch
from regard.torch._sdpa import scaled_dot_product_attention
from regard.torch._weights import weights

__all__ = [
    "WorkList",
    "append",
    "attention",
    "dropout_mask",
    "explain",
    "merge",
    "patch",
    "scaled_dot_product_attention",
    "weights",
]
