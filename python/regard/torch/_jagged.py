"""Jagged nested tensors, which are packed sequences with their offsets. Nothing is copied."""

from typing import Any

import torch
from torch import Tensor

from regard.torch._attention import attention
from regard.torch._private import jagged_axis, known_seqlens


def attend_jagged(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """PyTorch's attention on [batch, heads, jagged tokens, dim]."""
    if attn_mask is not None:
        raise ValueError("attn_mask is given; it must be None with jagged tensors, as in PyTorch")
    q, k, v = _packed("query", query), _packed("key", key), _packed("value", value)
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value have different jagged axes; make them from the same offsets")
    if not enable_gqa and k.shape[1] not in (1, q.shape[1]):
        raise ValueError(f"key has {k.shape[1]} heads and query {q.shape[1]}, with enable_gqa=False")

    offsets, lengths, (shortest, longest) = query.offsets(), query.lengths(), known_seqlens(query)
    out = attention(
        q,
        k,
        v,
        layout="thd",
        scale=scale,
        causal=is_causal,
        align="top_left",
        dropout_p=dropout_p,
        cu_seqlens_q=offsets,
        cu_seqlens_kv=key.offsets(),
        seqlens_q=lengths,
        seqlens_kv=key.lengths(),
        max_seqlen_q=longest,
        max_seqlen_kv=known_seqlens(key)[1],
    )
    return torch.nested.nested_tensor_from_jagged(out.transpose(0, 1), offsets, lengths, 2, shortest, longest)


def _packed(name: str, tensor: Any) -> Tensor:
    """[tokens, heads, dim]. Operations on the nested tensor itself are slow, so this makes few."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
        raise TypeError(f"{name} is not jagged; all three tensors must be jagged, or all dense")
    values = tensor.values()
    if values.dim() != 3 or jagged_axis(tensor) != 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [batch, heads, jagged, dim]")
    return values.transpose(0, 1)
