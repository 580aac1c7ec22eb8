"""A stand-in for `_native_multi_head_attention`, the fast path of PyTorch's attention layers in inference."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1


class Call(NamedTuple):
    """The operator's arguments. It computes the projections too."""

    query: Tensor
    key: Tensor
    value: Tensor
    width: int
    heads: int
    in_weight: Tensor
    in_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    hidden: Tensor | None = None
    need_weights: bool = True
    average_weights: bool = True
    mask_type: int | None = None


def attend(call: Call) -> Tensor:
    """The operator's result, by way of `scaled_dot_product_attention`."""
    projections = zip(call[:3], call.in_weight.chunk(3), call.in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*parts).unflatten(-1, (call.heads, -1)).transpose(1, 2) for parts in projections)
    mask = None if call.hidden is None else call.hidden.logical_not()
    if mask is not None and call.mask_type == _KEY_PADDING:
        mask = mask[:, None, None]
    out = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(out.transpose(1, 2).flatten(2), call.out_weight, call.out_bias)
