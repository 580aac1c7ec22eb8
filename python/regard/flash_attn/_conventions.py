"""FlashAttention-2's options and results in terms of Regard's."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from regard._renaming import renaming
from regard.torch import attention, dropout_mask, weights
from regard.torch._attention import Keywords
from regard.torch._dropout import draw_rng_state
from regard.torch._scalars import plain
from regard.torch._without_autocast import without_autocast

NAMES = {
    "scale": "softmax_scale",
    "window_left": "window_size[0]",
    "window_right": "window_size[1]",
    "cu_seqlens_kv": "cu_seqlens_k",
    "max_seqlen_kv": "max_seqlen_k",
}


def translate(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> Keywords:
    """`attention`'s keywords for the options that all of FlashAttention's functions share."""
    try:
        left, right = window_size
        window = plain(left) if left >= 0 else None, plain(right) if right >= 0 else None
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size is {window_size!r}; it must be (left, right), with -1 for an open side"
        ) from None
    softcap = plain(softcap)
    keywords: Keywords = {
        "scale": plain(softmax_scale),
        "causal": plain(causal),
        "window": window,
        "align": "bottom_right",
        "softcap": None if isinstance(softcap, (float, Real)) and softcap <= 0 else softcap,
        "deterministic": True if deterministic else None,
    }
    if alibi_slopes is not None:
        keywords["alibi_slopes"] = alibi_slopes
    return keywords


def flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives +inf for a query that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)


@without_autocast
@renaming(**NAMES, page_table="block_table", seqlens_kv="cu_seqlens_k.diff()")
def attend(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, return_attn_probs: bool, keywords: Keywords
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    dropout_p = plain(dropout_p)
    with_dropout: Keywords = {**keywords, "dropout_p": dropout_p}
    if not return_attn_probs:
        return attention(q, k, v, **with_dropout)
    rng_state = with_dropout["rng_state"] = draw_rng_state(q.device) if dropout_p else None
    out, lse = attention(q, k, v, return_lse=True, **with_dropout)
    if rng_state is None:
        return out, flash_lse(lse), q.new_empty(0)
    probabilities = weights(q.detach(), k.detach(), **keywords).to(q.dtype)
    kept = dropout_mask(probabilities.shape, dropout_p, rng_state)
    return out, flash_lse(lse), torch.where(kept, probabilities, -probabilities)


def unpack(name: str, packed: Tensor, rank: int) -> Sequence[Tensor]:
    """Splits the tensor "qkv" or "kv" into a view for each letter of its name."""
    parts = len(name)
    if packed.dim() != rank or packed.shape[-3] != parts:
        raise ValueError(
            f"{name} has shape {list(packed.shape)}; it needs {rank} axes, ending [{parts}, heads, dim]"
        )
    return packed.unbind(-3)


def packing(
    starts_q: Tensor, starts_k: Tensor, longest_q: int | Tensor | None, longest_k: int | Tensor | None
) -> Keywords:
    return {
        "layout": "thd",
        "cu_seqlens_q": starts_q,
        "cu_seqlens_kv": starts_k,
        "max_seqlen_q": hint(longest_q),
        "max_seqlen_kv": hint(longest_k),
    }


def hint(longest: int | Tensor | None) -> int | None:
    """Drops a `max_seqlen` that is a tensor, such as `lengths.max()`. Reading it would wait for the GPU."""
    return None if isinstance(longest, Tensor) else longest
