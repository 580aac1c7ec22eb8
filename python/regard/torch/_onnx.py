"""What `torch.onnx.export` puts in place of the forward operators: unfused attention."""

from typing import Any

import torch
from torch import Tensor

from regard.torch import _private, _unfused
from regard.torch._launch import result_type
from regard.torch._operators import OPERATORS


def _decompose(*arguments: Any) -> tuple[Tensor, ...]:
    return _decompose_with_max(*arguments)[:-1]


def _decompose_with_max(*arguments: Any) -> tuple[Tensor, ...]:
    options, tensors, _ = OPERATORS["forward"].unflatten(arguments)
    call = options | tensors
    if call["dropout_p"]:
        raise ValueError(f"dropout_p is {call['dropout_p']}; it must be 0 for ONNX, so export in eval mode")
    q, k, v = (_unfused.spread(call, name, room=call[name].shape[0]) for name in "qkv")
    weights, lse, largest = _unfused.softmax(call, q, k, torch.arange(q.ids.shape[1], device=q.ids.device))
    out = _unfused.product(weights, v.values)
    if call["layout"] == "thd":
        out, lse, largest = (_packed(result, call["cu_seqlens_q"]) for result in (out, lse, largest))
        lse, largest = lse.T.contiguous(), largest.T.contiguous()
    else:
        out = out.permute(["bhsd".index(axis) for axis in call["layout"]])
    stats = torch.stack([lse, torch.ones_like(lse)], -1)
    return _nested_like(out.to(result_type(call["q"])), call["q"]), lse, stats, largest


def _packed(padded: Tensor, offsets: Tensor) -> Tensor:
    """From [batch, heads, tokens, ...] back to packed [tokens, heads, ...]."""
    tokens = torch.arange(padded.shape[2], device=padded.device)
    sequences = (tokens[:, None] >= offsets[1:-1]).sum(-1)
    # A token before the first sequence takes the last place, which is then padding too.
    places = torch.where(tokens < offsets[0], padded.shape[2] - 1, tokens - offsets[sequences])
    return padded.transpose(1, 2)[sequences, places]


def _nested_like(out: Tensor, q: Tensor) -> Tensor:
    """Gives `out` the strides that the operator's result has, which later views in the graph rely on."""
    order = [*(axis for axis in q.dim_order() if axis != q.dim() - 1), q.dim() - 1]
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(q.dim())])


_private.register_for_onnx(torch.ops.regard.forward.default, _decompose)
_private.register_for_onnx(torch.ops.regard.forward_with_max.default, _decompose_with_max)
