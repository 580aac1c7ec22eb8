"""Ulysses: ranks trade their tokens of all heads for all tokens of some heads, attend, and trade back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed import ProcessGroup

from regard._arguments import Options
from regard._origins import at_origin
from regard._shapes import axes_of
from regard.distributed._split import Split, sendable
from regard.torch._autograd import attend
from regard.torch._launch import Tensors

Attend = Callable[[Options, Tensors, bool, bool], Sequence[Tensor]]


def ulysses_attention(
    group: ProcessGroup | None,
    split: Split,
    options: Options,
    tensors: Tensors,
    return_lse: bool,
    return_max_scores: bool,
    inner: Attend = attend,
) -> Sequence[Tensor]:
    """`attend`, for this rank's queries. Only q, k and v are shards."""
    layout, rank = options["layout"], dist.get_rank(group)
    inputs = dict(tensors)
    for name, tensor in tensors.items():
        axes = axes_of(name, layout, tensor.dim()).replace("g", "h").replace("j", "i")
        if name in ("q", "k", "v"):
            inputs[name] = _to_heads(_divisible(tensor, axes.index("h"), split.ranks), axes, split, group)
        elif (axis := axes.find("h")) >= 0 and tensor.shape[axis] > 1:
            inputs[name] = _divisible(tensor, axis, split.ranks).chunk(split.ranks, axis)[rank]

    first_head = rank * inputs["q"].shape[layout.index("h")]
    out, *others = inner(at_origin(options, 0, first_head), inputs, return_lse, return_max_scores)
    out = _to_tokens(out, axes_of("out", layout), 0, split, group)
    return [out, *(_to_tokens(rows, axes_of("lse", layout), -math.inf, split, group) for rows in others)]


def _divisible(tensor: Tensor, axis: int, ranks: int) -> Tensor:
    """Repeats each head the fewest times that make the heads divisible among the ranks."""
    repeats = ranks // math.gcd(tensor.shape[axis], ranks)
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, axis)


def _wire_axes(axes: str) -> tuple[int, int]:
    """The places of the two axes that are sent outermost: the rank, split from h, and the chunk, from i."""
    head, token = axes.index("h"), axes.index("i")
    return head + (token < head), token + (head < token)


def _to_heads(own: Tensor, axes: str, split: Split, group: ProcessGroup | None) -> Tensor:
    """Trades this rank's tokens of all heads for all tokens of its share of the heads."""
    cuts = {"h": split.ranks, "i": 2}
    sizes = zip(axes, own.shape, strict=True)
    shape = [part for axis, n in sizes for part in ((cuts[axis], n // cuts[axis]) if axis in cuts else (n,))]
    received = _AllToAll.apply(own.reshape(shape).movedim(_wire_axes(axes), (0, 1)), group)
    return split.collect(received.flatten(0, 1).unbind(), axes.index("i"))


def _to_tokens(whole: Tensor, axes: str, padding: float, split: Split, group: ProcessGroup | None) -> Tensor:
    """The inverse of `_to_heads`. The shards' padding gets the value `padding`."""
    sent = torch.stack(split.deal(whole, axes.index("i"), padding)).unflatten(0, (split.ranks, 2))
    received: Tensor = _AllToAll.apply(sent, group)
    sizes = dict(zip(axes, whole.shape, strict=True))
    sizes |= {"h": sizes["h"] * split.ranks, "i": 2 * split.chunk}
    return received.movedim((0, 1), _wire_axes(axes)).reshape(*sizes.values())


class _AllToAll(Function):
    """Row r of the result is this rank's row of rank r's tensor. Backward is the same exchange."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(sendable(received), sendable(sent), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
