"""Runs a call whose functions have been traced."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._arguments import DEFAULTS, Options
from regard.flex_attention._evaluation import Sizes
from regard.flex_attention._masks import Lists, MaskPlan, plan_mask
from regard.flex_attention._private import needs_gradient
from regard.flex_attention._scores import plan_score
from regard.flex_attention._symbols import Trace, on_device
from regard.torch._launch import Tensors

_NO_MASK = MaskPlan()


class Call(NamedTuple):
    """The arguments of `flex_attention`, with traces in place of its functions."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    score: Trace | None
    mask: Trace | None
    lists: Lists | None


def run(call: Call, attend: Callable[[Options, Tensors], Sequence[Tensor]]) -> list[Tensor]:
    """Lowers the call and runs it through `attend`, which returns `out` and any of `lse` and `max_scores`.

    A term of the score that depends on the query alone changes no softmax weight. So it is left out of the
    kernel, and added to `lse` and `max_scores` afterwards as `shift`.
    """
    query, key, value, scale, score, mask, lists = call
    sizes = Sizes(*query.shape[:3], key.shape[2])  # type: ignore[call-arg]
    options = {**DEFAULTS, "layout": "bhsd", "scale": scale, "deterministic": None}
    tensors = {"q": query, "k": key, "v": value}
    if 0 in sizes:
        return list(attend(options, tensors))
    mask_plan = _NO_MASK
    if mask and lists:
        mask_plan = plan_mask(lists, mask, sizes)
        tensors |= mask_plan.arguments(on_device(mask, query.device).tensors)
    options |= mask_plan.band.options()
    if score is None:
        return list(attend(options, tensors))

    plan = plan_score(score, sizes, mask_plan.band, query)
    options |= plan.options
    if plan.factor != 1:
        options["scale"] = plan.factor * (query.shape[3] ** -0.5 if scale is None else scale)
    tensors |= plan.arguments(on_device(score, query.device).tensors)
    shift = tensors.pop("shift", None)
    out, *rows = attend(options, tensors)
    if shift is None:
        return [out, *rows]
    if plan.hides_rows:
        out = out.masked_fill(shift[..., None] == -math.inf, 0)
    if needs_gradient(shift):
        out = _WithZeroGradient.apply(out, shift)
    shifted = [row + shift for row in rows]
    return [out, *(row.masked_fill(row == -math.inf, -math.inf) for row in shifted)]


class _WithZeroGradient(torch.autograd.Function):
    """Gives `shift` a gradient of 0 through `out`. Optimisers treat a missing gradient differently."""

    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, shift: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.shape = inputs[1].shape

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        return dout, dout.new_zeros(ctx.shape, dtype=torch.float32)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, shift_tangent: Tensor) -> Tensor:
        return tangent
