"""Generation against a key-value cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard.flash_attn._conventions import hint, translate
from regard.flash_attn._generation import New, Places, fixes_splits, generate
from regard.flash_attn_interface._conventions import Extras
from regard.torch._without_autocast import without_autocast


@torch.no_grad()
@without_autocast
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As `regard.flash_attn`'s function of this name, with the options of `flash_attn_func` and these.

    Args:
        k, v: in q's type. Wider ones than an 8-bit cache are divided by the descales, and rounded.
        cu_seqlens_q, cu_seqlens_k_new: offsets, with which q, or k and v, are [tokens, heads, dim].
        rotary_seqlens: [batch], the position of each sequence's first new token. By default `cache_seqlens`.

    Returns:
        `out`, or with `return_softmax_lse` `(out, lse, empty, empty)`. In the last two, FlashAttention-3
        gives the parts of keys that it has split.
    """
    keywords = translate(softmax_scale, causal, window_size, softcap, None, fixes_splits(num_splits))
    keywords.update(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if cu_seqlens_q is not None:
        keywords.update(layout="thd", cu_seqlens_q=cu_seqlens_q, max_seqlen_q=hint(max_seqlen_q))
    extras = Extras(qv, attention_chunk, return_softmax_lse)
    extras.check(q, v_cache, keywords)
    places = Places(cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table")
    q_step = int(causal or max(window_size) >= 0 or attention_chunk > 0)
    new = New(k, v, rotary_cos, rotary_sin, rotary_interleaved, q_step, cu_seqlens_k_new, rotary_seqlens)
    results = generate(extras.attend, keywords, q, k_cache, v_cache, places, new)
    return (*results, results[1].new_empty(0), results[1].new_empty(0)) if return_softmax_lse else results


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Empty, since each call divides its own work on the device."""
    return torch.empty(0, dtype=torch.int32, device=cache_seqlens.device)
