"""The functions for training. Each returns `out`, or `(out, lse)` with `return_attn_probs`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._renaming import renaming
from regard.flash_attn._conventions import NAMES, packing, translate, unpack
from regard.flash_attn_interface._conventions import Extras
from regard.torch import merge
from regard.torch._without_autocast import without_autocast


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, tokens, heads, dim].

    Args:
        qv: q's shape with v's dim. qv·v is added to q·k before the scale.
        q_descale, k_descale, v_descale: [batch, k's heads], what inputs in float8_e4m3fn are multiplied by.
            With such a q the result is bfloat16.
        attention_chunk: if not 0, the keys are cut into chunks of this size, and a query sees only its own.
    """
    return flash_attn_varlen_func(
        q, k, v, None, None, None, None, None, None, softmax_scale, causal, qv,
        q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim], or with `num_heads_q` has all their heads on one axis."""
    if qkv.dim() != 4:
        q, k, v = unpack("qkv", qkv, rank=5)
    elif num_heads_q is not None and num_heads_q in range(qkv.shape[2] - 2, 0, -2):
        q, k, v = qkv.tensor_split((num_heads_q, (num_heads_q + qkv.shape[2]) // 2), 2)
    else:
        raise ValueError(
            f"num_heads_q is {num_heads_q}; it must leave k and v equal shares of {qkv.shape[2]} heads"
        )
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk,
        softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


@without_autocast
@renaming(**NAMES, seqlens_q="seqused_q", seqlens_kv="seqused_k")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """A side with offsets is [tokens, heads, dim]. `seqused_*` are lengths, where they leave room unused."""
    keywords = translate(softmax_scale, causal, window_size, softcap, None, deterministic)
    keywords.update(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    keywords.update(seqlens_q=seqused_q, seqlens_kv=seqused_k)
    extras = Extras(qv, attention_chunk, return_attn_probs)
    extras.check(q, v, keywords)
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return extras.attend(q, k, v, keywords)

    if cu_seqlens_k is None:
        cu_seqlens_k, max_seqlen_k = _rows("k", k), k.shape[1]
        if v.shape[:2] != k.shape[:2]:
            raise ValueError(f"v has shape {list(v.shape)}; it must begin with k's {list(k.shape[:2])}")
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    if cu_seqlens_q is not None:
        return extras.attend(
            q, k, v, {**keywords, **packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)}
        )

    keywords.update(packing(_rows("q", q), cu_seqlens_k, q.shape[1], max_seqlen_k))
    extras = Extras(None if qv is None else qv.flatten(0, 1), attention_chunk, True)
    out, lse = extras.attend(q.flatten(0, 1), k, v, keywords)
    out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return (out, lse) if return_attn_probs else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of parts, which are [parts, batch, tokens, heads, dim] and the same without dim."""
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        shapes = f"{list(out_partial.shape)} and {list(lse_partial.shape)}"
        raise ValueError(
            f"out_partial and lse_partial have shapes {shapes}; they must share 4 of the first's 5 axes"
        )
    unseen = lse_partial.isinf()[..., None]  # such a part's out may hold anything
    joined, lse = merge(out_partial.masked_fill(unseen, 0).unbind(), lse_partial.transpose(2, 3).unbind())
    joined, lse = joined.to(out_dtype or out_partial.dtype), lse.transpose(1, 2)
    if out is None:
        return joined, lse
    if (out.shape, out.dtype) != (joined.shape, joined.dtype):
        raise ValueError(
            f"out is {list(out.shape)} in {out.dtype}; it must be {list(joined.shape)} in {joined.dtype}"
        )
    return out.copy_(joined), lse


def _rows(name: str, x: Tensor) -> Tensor:
    """The offsets of a batch's rows, laid end to end."""
    if x.dim() != 4:
        raise ValueError(f"{name} has shape {list(x.shape)}; without cu_seqlens_{name} it must have 4 axes")
    return torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
