"""Ulysses: ranks trade their tokens of all heads for all tokens of some heads, attend, and trade back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed import ProcessGroup

from regard._options import Options
from regard._tensors import lse_axes
from regard.distributed._split import Split
from regard.torch._autograd import attend
from regard.torch._launch import Tensors

# Inputs that every rank is given whole, and their head axis.
_HEAD_AXES = {"mask": -3, "bias": -3, "alibi_slopes": -1, "sinks": -1}


def ulysses_attention(
    group: ProcessGroup | None, split: Split, options: Options, tensors: Tensors, return_lse: bool
) -> Sequence[Tensor]:
    """Differentiable `[out]` or `[out, lse]` of this rank's queries. Only q, k and v are shards."""
    layout = options.layout
    heads = tensors["q"].shape[layout.index("h")] // split.ranks
    first_head = dist.get_rank(group) * heads
    inputs = dict(tensors)
    for name in "qkv":
        inputs[name] = _to_heads(_divisible(tensors[name], layout, split.ranks), layout, split, group)
    for name, axis in _HEAD_AXES.items():
        if name in inputs and inputs[name].dim() >= -axis and inputs[name].shape[axis] > 1:
            inputs[name] = inputs[name].narrow(axis, first_head, heads)

    out, *lse = attend(options._replace(dropout_origin=(0, first_head, 0, 0)), inputs, return_lse)
    out = _to_tokens(out, layout, 0, split, group)
    return [out, *(_to_tokens(rows, lse_axes(layout), -math.inf, split, group) for rows in lse)]


def _divisible(tensor: Tensor, layout: str, ranks: int) -> Tensor:
    """Repeats key-value heads as seldom as gives each rank whole ones."""
    axis = layout.index("h")
    repeats = ranks // math.gcd(tensor.shape[axis], ranks)
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, axis)


def _wire_axes(axes: str) -> tuple[int, int]:
    """Once heads are cut by rank and tokens by chunk: those two new axes, which go first on the wire."""
    head, token = axes.index("h"), axes.index("s")
    return head + (token < head), token + (head < token)


def _to_heads(own: Tensor, axes: str, split: Split, group: ProcessGroup | None) -> Tensor:
    cuts = {"h": split.ranks, "s": 2}
    sizes = zip(axes, own.shape, strict=True)
    shape = [part for axis, n in sizes for part in ((cuts[axis], n // cuts[axis]) if axis in cuts else (n,))]
    received = _AllToAll.apply(own.reshape(shape).movedim(_wire_axes(axes), (0, 1)), group)
    return split.collect(received.flatten(0, 1).unbind(), axes.index("s"))


def _to_tokens(whole: Tensor, axes: str, padding: float, split: Split, group: ProcessGroup | None) -> Tensor:
    sent = torch.stack(split.deal(whole, axes.index("s"), padding)).unflatten(0, (split.ranks, 2))
    received: Tensor = _AllToAll.apply(sent, group)
    sizes = dict(zip(axes, whole.shape, strict=True))
    sizes |= {"h": sizes["h"] * split.ranks, "s": 2 * split.chunk}
    return received.movedim((0, 1), _wire_axes(axes)).reshape(*sizes.values())


class _AllToAll(Function):
    """Row r of the result is this rank's row of rank r's tensor. That is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
