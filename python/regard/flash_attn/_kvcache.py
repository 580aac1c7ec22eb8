"""Generation against a key-value cache."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from regard._renaming import renaming
from regard.flash_attn._cache import Cache, require_within
from regard.flash_attn._conventions import NAMES, flash_lse, translate
from regard.flash_attn._rotary import Rotary
from regard.torch import attention
from regard.torch._attention import Keywords


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to all that they then hold. It has no backward.

    Args:
        q: [batch, queries, heads, dim].
        k_cache, v_cache: [entries, capacity, heads, dim], or with `block_table` [blocks, block size, ...].
        k, v: [batch, new tokens, heads, dim], written from `cache_seqlens` on. What does not fit is an error
            on the CPU and with REGARD_CHECK=1, and is otherwise left out.
        rotary_cos, rotary_sin: [positions, rotary dim / 2]. They rotate k from position `cache_seqlens` on,
            and q likewise if `causal` or `window_size` is given, or else all of q by that one position.
        cache_seqlens: how much of each cache is in use, left padding included. By default all of it.
        cache_batch_idx: [batch], each sequence's entry in the caches, or its row of `block_table`.
        cache_leftpad: [batch], where each sequence starts in its cache.
        block_table: [batch, blocks]. Blocks may have any size.
        rotary_interleaved: rotate pairs of neighbours, and not the two halves of the rotary dim.
        num_splits: 0 lets the split of the keys follow the batch. Any other value asks for a fixed split,
            whose bits do not depend on the batch; Regard chooses its size.

    Returns:
        `out`, or `(out, lse)` with `return_softmax_lse`.
    """
    if num_splits < 0:
        raise ValueError(f"num_splits is {num_splits}; it must not be negative")
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits > 0)
    cache = _open(q, k_cache, v_cache, cache_batch_idx, block_table)
    lengths = _per_sequence("cache_seqlens", cache.capacity if cache_seqlens is None else cache_seqlens, q)
    if cache_leftpad is not None:
        cache_leftpad = _per_sequence("cache_leftpad", cache_leftpad, q)
        require_within("cache_leftpad", cache_leftpad, 0, cache.capacity, "the cache's capacity")
    rotating = rotary_cos is not None or rotary_sin is not None

    if k is not None or v is not None or rotating:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("k, v, rotary_cos and rotary_sin each need all of k, v and cache_seqlens")
        _attend(q[:, :0], cache, lengths, False, keywords)  # refuses a bad call before the cache is written
        positions = _counting_from(lengths, k)
        if rotating:
            ordered = causal or max(window_size) >= 0
            rotary = Rotary.of(rotary_cos, rotary_sin, rotary_interleaved, q.shape[-1])
            for_keys = for_queries = rotary.at(positions)
            if q.shape[1] != 1 or k.shape[1] != 1:
                for_queries = rotary.at(_counting_from(lengths, q) if ordered else lengths[:, None])
            q, k = for_queries.rotate(q), for_keys.rotate(k)
        cache.append(k, v, positions)
        lengths = lengths + k.shape[1]

    if cache_leftpad is not None:
        require_within("cache_seqlens", lengths, 0, cache.capacity, "the cache's capacity")
        lengths = (lengths.clamp(max=cache.capacity) - cache_leftpad).clamp(min=0)
        cache = cache.starting_at(cache_leftpad)
    return _attend(q, cache, lengths, return_softmax_lse, keywords)


@renaming(**NAMES, k="k_cache", v="v_cache", seqlens_kv="cache_seqlens")
def _attend(q: Tensor, cache: Cache, lengths: Tensor, return_lse: bool, keywords: Keywords) -> Any:
    keywords = {**keywords, "page_table": cache.table, "seqlens_kv": lengths}
    if not return_lse:
        return attention(q, cache.k, cache.v, **keywords)
    out, lse = attention(q, cache.k, cache.v, return_lse=True, **keywords)
    return out, flash_lse(lse)


def _open(q: Tensor, k_cache: Tensor, v_cache: Tensor, entries: Tensor | None, table: Tensor | None) -> Cache:
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have 4 axes")
    if entries is None and table is None:
        return Cache(k_cache[: len(q)], v_cache[: len(q)], None)
    if entries is None:
        return Cache(k_cache, v_cache, table)
    entries = _per_sequence("cache_batch_idx", entries, q)
    if table is None:
        return Cache(k_cache, v_cache, entries[:, None])
    require_within("cache_batch_idx", entries, 0, len(table) - 1, "the last row of block_table")
    inside = entries.clamp(0, len(table) - 1)
    return Cache(k_cache, v_cache, torch.where((inside == entries)[:, None], table[inside], -1))


def _per_sequence(name: str, value: int | Tensor, q: Tensor) -> Tensor:
    if isinstance(value, Integral | torch.SymInt):
        return torch.full((len(q),), value, dtype=torch.int32, device=q.device)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {value!r}; it must be an integer or a tensor")
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has type {value.dtype}; it must be int32 or int64")
    if value.shape != (len(q),) or value.device != q.device:
        raise ValueError(
            f"{name} is {list(value.shape)} on {value.device}; it must be [{len(q)}] on {q.device}"
        )
    return value


def _counting_from(first: Tensor, tokens: Tensor) -> Tensor:
    count = tokens.shape[1]
    return first[:, None] if count == 1 else first[:, None] + torch.arange(count, device=first.device)
