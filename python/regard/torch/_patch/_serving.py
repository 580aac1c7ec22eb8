"""Runs a patched call on Regard, and mimics the back end that PyTorch would have chosen.

Callers may rely on three things that differ between those back ends: the result's strides, which tensors may
be changed in place before backward, and whether derivatives of every order exist.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard.torch import _private
from regard.torch._attention import attention
from regard.torch._dropout import draw_rng_state, dropout_mask
from regard.torch._sdpa import attend_as_pytorch


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, and the patch's precision."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    precision: str | None = None

    def tensors(self) -> tuple[Tensor, ...]:
        return self[:3] if self.attn_mask is None else (*self[:3], self.attn_mask)

    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors())


def serve(call: Call, backend: int, precision: str | None) -> Tensor:
    """`backend` is the `SDPBackend` that PyTorch would have run."""
    if precision and call.query.itemsize == 2:
        call = call._replace(precision=precision)
    if backend == _private.MATH:
        return _train_as_unfused(call) if call.needs_gradient() else _fused(call).contiguous()
    if call.attn_mask is not None and call.attn_mask.dtype == torch.bool and call.needs_gradient():
        call = call._replace(attn_mask=_copy(call.attn_mask))  # PyTorch saves an additive copy
    out = _fused(call)  # with its axes nested as the query's are
    return out.transpose(-3, -2).contiguous().transpose(-3, -2) if backend == _private.EFFICIENT else out


def _train_as_unfused(call: Call) -> Tensor:
    """Mimics PyTorch's unfused path, which has derivatives of every order.

    That path saves neither its inputs nor its result, so the caller may change them. This one saves copies.
    """
    rng_state = draw_rng_state(call.query.device) if call.dropout_p else None
    douts: list[Tensor] = []
    options = call[4:]
    inputs = _HigherOrder.apply(partial(_unfused, options, rng_state), douts, *map(_copy, call.tensors()))
    out = _fused(_with(inputs, options), rng_state)
    out.register_hook(douts.append)
    return out.clone(memory_format=torch.contiguous_format)


def _with(tensors: tuple[Tensor, ...], options: tuple[Any, ...]) -> Call:
    return Call._make((*tensors, None)[:4] + options)


def _copy(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bool:  # a mask that was expanded stays small
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return tensor.clone()


def _fused(call: Call, rng_state: Tensor | None = None) -> Tensor:
    q, k, v, mask, dropout_p, causal, scale, enable_gqa, precision = call
    options: dict[str, Any] = {"layout": "bhsd", "align": "top_left", "causal": causal, "scale": scale}
    options |= {"dropout_p": dropout_p, "precision": precision}
    if rng_state is None:
        return attend_as_pytorch(q, k, v, mask, options, enable_gqa)
    if mask is not None:
        options["mask" if mask.dtype == torch.bool else "bias"] = mask
    out: Tensor = attention(q, k, v, rng_state=rng_state, **options)
    return out


def _unfused(options: tuple[Any, ...], rng_state: Tensor | None, *tensors: Tensor) -> Tensor:
    q, k, v, mask, dropout_p, causal, scale, enable_gqa, _ = _with(tensors, options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -math.inf).to(q.dtype)
    out, weights = _private.unfused_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=enable_gqa)
    if rng_state is None:
        return out
    kept = weights * dropout_mask(weights.shape, dropout_p, rng_state) / (1 - dropout_p)
    return kept @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


class _HigherOrder(torch.autograd.Function):
    """Passes attention's inputs through. With `create_graph`, it swaps their gradients for unfused ones."""

    @staticmethod
    def forward(ctx: Any, unfused: Callable[..., Tensor], douts: list[Tensor], *inputs: Tensor) -> Any:
        ctx.unfused, ctx.douts = unfused, douts
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        outputs = tuple(tensor.view_as(tensor) for tensor in inputs)
        needs = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*(t for t, needed in zip(outputs, needs, strict=True) if not needed))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        dout = ctx.douts.pop()
        if dout is None or not torch.is_grad_enabled():
            return None, None, *gradients
        inputs = ctx.saved_tensors
        learned = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(torch.autograd.grad(ctx.unfused(*inputs), learned, dout, create_graph=True))
        return None, None, *(next(found) if tensor.requires_grad else None for tensor in inputs)
