"""The six functions for training. Each returns `out`, or `(out, lse, S_dmask)` with `return_attn_probs`.

`S_dmask` is empty without dropout. With it, it holds the softmax's weights, negated where they were dropped.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from regard.flash_attn._conventions import attend, packing, translate, unpack


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, tokens, heads, dim]. k and v may have fewer heads."""
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return attend(q, k, v, dropout_p, return_attn_probs, keywords)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim]."""
    q, k, v = unpack("qkv", qkv, rank=5)
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return attend(q, k, v, dropout_p, return_attn_probs, keywords)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [batch, tokens, 2, heads, dim]."""
    k, v = unpack("kv", kv, rank=5)
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return attend(q, k, v, dropout_p, return_attn_probs, keywords)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are [tokens, heads, dim]. With `block_table`, k and v are [blocks, size, heads, dim]."""
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    keywords.update(packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    if block_table is not None:
        keywords.update({"page_table": block_table, "seqlens_kv": cu_seqlens_k.diff(), "cu_seqlens_kv": None})
    return attend(q, k, v, dropout_p, return_attn_probs, keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, heads, dim]."""
    q, k, v = unpack("qkv", qkv, rank=4)
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    keywords.update(packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen))
    return attend(q, k, v, dropout_p, return_attn_probs, keywords)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [tokens, 2, heads, dim]."""
    k, v = unpack("kv", kv, rank=4)
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    keywords.update(packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    return attend(q, k, v, dropout_p, return_attn_probs, keywords)
