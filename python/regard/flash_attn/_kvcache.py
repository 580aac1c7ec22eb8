"""Generation against a key-value cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regard.flash_attn._conventions import flash_lse, translate
from regard.flash_attn._generation import New, Places, fixes_splits, generate
from regard.torch import attention
from regard.torch._attention import Keywords
from regard.torch._without_autocast import without_autocast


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
        rotary_cos, rotary_sin: [positions, rotary dim / 2]. They rotate k from position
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
            its bad writes are left out, and either this call raises, or that sequence's rows are NaN and a
            later one does.
    """
    keywords = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, fixes_splits(num_splits))
    places = Places(cache_seqlens, cache_batch_idx, cache_leftpad, block_table, "block_table")
    q_step = int(causal or max(window_size) >= 0)
    new = New(k, v, rotary_cos, rotary_sin, rotary_interleaved, q_step)
    return generate(partial(_attend, return_softmax_lse), keywords, q, k_cache, v_cache, places, new)


def _attend(return_lse: bool, q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> Any:
    if not return_lse:
        return attention(q, k, v, **keywords)
    out, lse = attention(q, k, v, return_lse=True, **keywords)
    return out, flash_lse(lse)
