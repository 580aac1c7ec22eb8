"""Generation against a key-value cache."""

import re
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._renaming import renaming
from regard.flash_attn._cache import Cache
from regard.flash_attn._conventions import NAMES, flash_lse, translate
from regard.flash_attn._ranges import require_within, within
from regard.flash_attn._rotary import Rotary
from regard.torch import attention
from regard.torch._attention import Keywords
from regard.torch._without_autocast import without_autocast

_CAPACITY = "the cache's capacity"
_REFUSED = -1  # as a length or a page, the library answers it with NaN and an error


@torch.no_grad()
@without_autocast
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
        k, v: [batch, new tokens, heads, dim], written from `cache_seqlens` on.
        rotary_cos, rotary_sin: [capacity or more, rotary dim / 2]. They rotate k from position
            `cache_seqlens` on, and q likewise if `causal` or `window_size` is given, or else all of q by that
            one position.
        cache_seqlens: how much of each cache is in use, left padding included. By default all of it.
        cache_batch_idx: [batch], each sequence's entry in the caches, or its row of `block_table`.
        cache_leftpad: [batch], where each sequence starts in its cache.
        block_table: [batch, blocks]. Blocks may have any size.
        rotary_interleaved: rotate pairs of neighbours, and not the two halves of the rotary dim.
        num_splits: 0 lets the split of the keys follow the batch. Any other value asks for a fixed split,
            whose bits do not depend on the batch; Regard chooses its size.

    Returns:
        `out`, or `(out, lse)` with `return_softmax_lse`.

    Raises:
        ValueError: for an index out of range, or tokens that do not fit. Where only a GPU holds the value,
            that sequence's rows are NaN, its bad writes are left out, and a later call raises.
    """
    if num_splits < 0:
        raise ValueError(f"num_splits is {num_splits}; it must not be negative")
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits > 0)
    cache = _open(q, k_cache, v_cache, cache_batch_idx, block_table)
    attend = partial(_attend, keywords, _sources(cache_leftpad, cache_batch_idx))
    used = cache.capacity if cache_seqlens is None else cache_seqlens
    first = None if cache_leftpad is None else _bounded("cache_leftpad", cache_leftpad, q, cache.capacity)
    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        rotary = Rotary.of(rotary_cos, rotary_sin, rotary_interleaved, q.shape[-1], cache.capacity)

    if k is not None or v is not None or rotary is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("k, v, rotary_cos and rotary_sin each need all of k, v and cache_seqlens")
        cache.check_new(k, v, len(q))
        turns = q.shape[1] if causal or max(window_size) >= 0 else 1  # the rotary positions that q takes
        start, valid = _bounded("cache_seqlens", used, q, *_last_start(cache, k, rotary, turns))
        valid = valid if first is None else valid & first.valid
        # This refuses a bad call before the cache is written. A GPU must find a bad page only once, below.
        attend(q[:, :0], cache, start if q.is_cpu else torch.zeros_like(start), False)
        positions = _counting_from(start, k.shape[1])
        if rotary is not None:
            for_keys = rotary.at(positions)
            for_queries = for_keys if turns == k.shape[1] else rotary.at(_counting_from(start, turns))
            q, k = for_queries.rotate(q), for_keys.rotate(k)
        cache.append(k, v, positions, valid)
        lengths = start + k.shape[1]
    elif first is not None:
        lengths, valid = _bounded("cache_seqlens", used, q, cache.capacity)
        valid = valid & first.valid
    else:
        return attend(q, cache, _per_sequence("cache_seqlens", used, q, cache.capacity), return_softmax_lse)

    if first is not None:
        lengths, cache = (lengths - first.values).clamp(min=0), cache.starting_at(first.values)
    return attend(q, cache, torch.where(valid, lengths, _REFUSED), return_softmax_lse)


@renaming(**NAMES, k="k_cache", v="v_cache")
def _attend(
    keywords: Keywords, sources: dict[str, str], q: Tensor, cache: Cache, lengths: Tensor, return_lse: bool
) -> Any:
    try:
        results = attention(
            q, cache.k, cache.v, page_table=cache.table, seqlens_kv=lengths, return_lse=return_lse, **keywords
        )
    except (TypeError, ValueError) as error:  # perhaps about an earlier step, so the names may stand anywhere
        message = re.sub(r"\w+", lambda word: sources.get(word[0], word[0]), str(error))
        error.args = (message.replace(f" holds {_REFUSED} ", " holds a bad value "),)
        raise
    return (results[0], flash_lse(results[1])) if return_lse else results


def _sources(padding: Tensor | None, entries: Tensor | None) -> dict[str, str]:
    """The arguments that the library's index tensors are made from."""
    return {
        "seqlens_kv": "cache_seqlens" if padding is None else "cache_leftpad or cache_seqlens",
        "page_table": "block_table" if entries is None else "cache_batch_idx or block_table",
    }


def _last_start(cache: Cache, k: Tensor, rotary: Rotary | None, turns: int) -> tuple[int, str]:
    """The most that `cache_seqlens` may be, and why."""
    room = cache.capacity - k.shape[1]
    if rotary is None or room + turns <= len(rotary.cos):
        return room, "to leave room for k"
    if turns > len(rotary.cos):
        raise ValueError(f"q has {turns} tokens, but rotary_cos has only {len(rotary.cos)} positions")
    return len(rotary.cos) - turns, "for q to lie in rotary_cos"


def _open(q: Tensor, k_cache: Tensor, v_cache: Tensor, entries: Tensor | None, table: Tensor | None) -> Cache:
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have 4 axes")
    if table is not None and table.dim() != 2:
        raise ValueError(f"block_table has shape {list(table.shape)}; it must be [batch, blocks]")
    name, rows = ("k_cache", len(k_cache)) if table is None else ("block_table", len(table))
    if rows < (len(q) if entries is None else min(len(q), 1)):
        raise ValueError(f"{name} has {rows} entries, which is too few for q's {len(q)} sequences")
    if entries is None:
        return (
            Cache(k_cache[: len(q)], v_cache[: len(q)], None)
            if table is None
            else Cache(k_cache, v_cache, table)
        )
    entries, valid = _bounded("cache_batch_idx", entries, q, rows - 1, f"the last entry of {name}")
    pages = entries[:, None] if table is None else table[entries]
    return Cache(k_cache, v_cache, torch.where(valid[:, None], pages, _REFUSED))


class _Bounded(NamedTuple):
    values: Tensor
    """Safe to index with."""
    valid: Tensor
    """Which are as they were given."""


def _bounded(name: str, value: int | Tensor, q: Tensor, high: int, why: str = _CAPACITY) -> _Bounded:
    values = _per_sequence(name, value, q, high, why)
    return _Bounded(values.clamp(0, high), within(name, values, high, why))


def _per_sequence(name: str, value: int | Tensor, q: Tensor, high: int, why: str = _CAPACITY) -> Tensor:
    if isinstance(value, Integral | torch.SymInt):
        require_within(name, value, high, why)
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


def _counting_from(first: Tensor, count: int) -> Tensor:
    return first[:, None] if count == 1 else first[:, None] + torch.arange(count, device=first.device)
