"""Joining attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from regard._arguments import LAYOUTS, choice
from regard._shapes import axes_of


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str = "bshd") -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over all keys, from those over disjoint sets of them. Differentiable.

    A row that saw no key has an lse of -inf, or of +inf as in FlashAttention. Give sinks to one part only.
    A float32 lse of size L carries a part's weight to about L * 2^-24, so parts whose scores all lie beside a
    huge bias, such as -1e9, do not merge exactly.
    """
    _check(outs, lses, layout)
    stacked = torch.stack(tuple(lses))
    stacked = stacked.masked_fill(stacked == math.inf, -math.inf)
    peak = stacked.detach().amax(0)
    empty = peak == -math.inf  # these rows are masked below, or they would get NaN gradients
    peak = peak.masked_fill(empty, 0)
    weights = (stacked - peak).exp()
    total = weights.sum(0).masked_fill(empty, 1)

    order = [axes_of("lse", layout).index(axis) for axis in axes_of("out", layout)[:-1]]
    shares = [share.permute(order).unsqueeze(-1) for share in weights / total]
    out = outs[0] * shares[0]
    for part, share in zip(outs[1:], shares[1:], strict=True):
        out = out.addcmul(part, share)
    return out.to(outs[0].dtype), (peak + total.log()).masked_fill(empty, -math.inf)


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str) -> None:
    choice("layout", layout, LAYOUTS)
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"there are {len(outs)} outs and {len(lses)} lses; give as many of each, 1 or more")
    for name, parts in (("outs", outs), ("lses", lses)):
        for index, part in enumerate(parts):
            if not (isinstance(part, Tensor) and part.is_floating_point()):
                found = part.dtype if isinstance(part, Tensor) else type(part).__name__
                raise TypeError(f"{name}[{index}] has type {found}; it must be a floating-point torch.Tensor")
    shape = list(outs[0].shape)
    if len(shape) != len(layout):
        raise ValueError(f"outs[0] has shape {shape}; layout {layout!r} needs {len(layout)} axes")
    rows = [shape[axes_of("out", layout).index(axis)] for axis in axes_of("lse", layout)]
    for name, parts, expected in (("outs", outs, shape), ("lses", lses, rows)):
        for index, part in enumerate(parts):
            if list(part.shape) != expected:
                raise ValueError(f"{name}[{index}] has shape {list(part.shape)}; it must be {expected}")
