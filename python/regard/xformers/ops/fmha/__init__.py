"""`memory_efficient_attention`, and the names that `xformers.ops.fmha` exports with it."""

import torch
from torch import Tensor

from regard._renaming import renaming
from regard.torch._autograd import attend
from regard.torch._dropout import draw_rng_state
from regard.xformers.ops.fmha import attn_bias
from regard.xformers.ops.fmha.attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "attn_bias",
    "memory_efficient_attention",
]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Tensors are [batch, tokens, heads, dim], [batch, tokens, dim] or [batch, tokens, groups, heads, dim].

    `attn_bias` is added to the scores, or is one of the masks in `fmha.attn_bias`. `p` is dropout's.
    """
    if op is not None:
        raise ValueError(f"op is {op!r}; it must be None, since Regard chooses its own kernel")
    if query.dim() not in (3, 4, 5) or not query.dim() == key.dim() == value.dim():
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(f"query, key and value have shapes {shapes}; all must have 3, 4 or 5 axes")
    if attn_bias is None or isinstance(attn_bias, Tensor):
        mask, bias = _NO_MASK, attn_bias
    elif isinstance(attn_bias, AttentionBias):
        if type(attn_bias).materialize is not AttentionBias.materialize:
            raise TypeError(
                f"attn_bias has type {type(attn_bias).__name__}, which overrides `materialize`; "
                "the kernels never call that, so pass the tensor that it returns"
            )
        mask, bias = attn_bias, attn_bias._bias
    else:
        raise TypeError(f"attn_bias is {attn_bias!r}; it must be a tensor, or a mask from regard.xformers")

    if query.dim() == 4:
        out = _attend(query, key, value, mask, bias, p, scale)
    else:
        q, k, v, bias = _with_one_head_axis(query, key, value, bias)
        out = _attend(q, k, v, mask, bias, p, scale).reshape(*query.shape[:-1], value.shape[-1])
    return out.contiguous() if output_dtype is None else out.contiguous().to(output_dtype)


_NO_MASK = AttentionBias()


def _with_one_head_axis(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    if q.dim() == 3:
        return q[:, :, None], k[:, :, None], v[:, :, None], None if bias is None else bias.unsqueeze(-3)
    if k.shape[2] != q.shape[2]:
        raise ValueError(f"key has {k.shape[2]} groups; it must have query's {q.shape[2]}")
    if k.stride(3) == v.stride(3) == 0:  # expanded over each group's heads
        k, v = k[:, :, :, :1], v[:, :, :, :1]
    if bias is not None:
        bias = bias.expand(len(q), *q.shape[2:4], q.shape[1], k.shape[1]).flatten(1, 2)
    return q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3), bias


@renaming(q="query", k="key", v="value", bias="attn_bias", dropout_p="p", cu_seqlens_q="attn_bias")
def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionBias, bias: Tensor | None, p: float, scale: float | None
) -> Tensor:
    """Bypasses `regard.torch.attention`. That saves host time, and skips autocast as xformers does."""
    options, tensors = mask._diagonal(), {"q": q, "k": k, "v": v}
    options["layout"], options["scale"] = "bshd", scale
    if bias is not None:
        tensors["bias"] = bias
    if p:
        options["dropout_p"], tensors["rng_state"] = p, draw_rng_state(q.device)
    if not isinstance(mask, BlockDiagonalMask):
        return attend(options, tensors, False)[0]
    mask._pack_call(options, tensors)
    return attend(options, tensors, False)[0][None]
