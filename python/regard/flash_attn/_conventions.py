"""FlashAttention-2's options and results in terms of Regard's."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Real
from typing import ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from regard._renaming import renaming
from regard.torch import attention, dropout_mask
from regard.torch._attention import Keywords
from regard.torch._dropout import draw_rng_state
from regard.torch._scalars import plain

P = ParamSpec("P")
Result = TypeVar("Result")

_WIDEST_VALUE = 512
NAMES = {
    "scale": "softmax_scale",
    "window_left": "window_size[0]",
    "window_right": "window_size[1]",
    "cu_seqlens_kv": "cu_seqlens_k",
    "max_seqlen_kv": "max_seqlen_k",
    "page_table": "block_table",
}


def translate(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> Keywords:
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


def without_autocast(function: Callable[P, Result]) -> Callable[P, Result]:
    """FlashAttention computes in the type that it is given."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
        if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
            return function(*arguments, **keywords)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return function(*arguments, **keywords)

    return call


@without_autocast
@renaming(**NAMES)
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
    if keywords.get("page_table") is not None:
        raise ValueError("return_attn_probs with dropout is not available together with block_table")
    weights = _weights(q.detach(), k.detach(), keywords)
    return (
        out,
        flash_lse(lse),
        torch.where(dropout_mask(weights.shape, dropout_p, rng_state), weights, -weights),
    )


def _weights(q: Tensor, k: Tensor, keywords: Keywords) -> Tensor:
    """The softmax's weights, [b, h, sq, skv]. They are what attention gives where v is the identity."""
    starts_q, starts_k = keywords.get("cu_seqlens_q"), keywords.get("cu_seqlens_kv")
    if starts_q is None or starts_k is None:
        places = torch.arange(k.shape[1], device=k.device)
        return _on_identity(q, k, places, k.shape[1], keywords).transpose(1, 2)

    tokens = torch.arange(len(k), device=k.device)
    places = tokens - starts_k[torch.searchsorted(starts_k.contiguous(), tokens, right=True) - 1]
    packed = _on_identity(q, k, places, keywords["max_seqlen_kv"] or len(k), keywords)
    rows = starts_q[:-1, None] + torch.arange(keywords["max_seqlen_q"] or len(q), device=q.device)
    rows = torch.where(rows < starts_q[1:, None], rows, len(q))
    return F.pad(packed, (0, 0, 0, 0, 0, 1))[rows].transpose(1, 2)


def _on_identity(q: Tensor, k: Tensor, places: Tensor, width: int, keywords: Keywords) -> Tensor:
    identity = (places[:, None, None] == torch.arange(width, device=k.device)).to(k.dtype)
    blocks = identity.expand(*k.shape[:-1], width).split(_WIDEST_VALUE, dim=-1)
    return torch.cat([attention(q, k, block, **keywords) for block in blocks], dim=-1)
