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
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
            raise TypeError(f"{name} is not jagged; all three tensors must be jagged, or all dense")
        if tensor.dim() != 4 or jagged_axis(tensor) != 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [batch, heads, jagged, dim]")
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value have different jagged axes; make them from the same offsets")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"key has {key.shape[1]} heads and query {query.shape[1]}, with enable_gqa=False")

    shortest, longest = known_seqlens(query)
    out = attention(
        *(tensor.transpose(1, 2).values() for tensor in (query, key, value)),
        layout="thd",
        scale=scale,
        causal=is_causal,
        align="top_left",
        dropout_p=dropout_p,
        cu_seqlens_q=query.offsets(),
        cu_seqlens_kv=key.offsets(),
        seqlens_q=query.lengths(),
        seqlens_kv=key.lengths(),
        max_seqlen_q=longest,
        max_seqlen_kv=known_seqlens(key)[1],
    )
    nested = torch.nested.nested_tensor_from_jagged(
        out, query.offsets(), query.lengths(), 1, shortest, longest
    )
    return nested.transpose(1, 2)
