"""The softmax's weights, which the fused kernels never store."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._arguments import DEFAULTS, WIDEST_V, window_sides
from regard.torch import _unfused
from regard.torch._attention import attention
from regard.torch._dropout import draw_rng_state, dropout_mask
from regard.torch._scalars import with_plain_numbers
from regard.torch._without_autocast import without_autocast


@without_autocast
def weights(
    q: Tensor,
    k: Tensor,
    *,
    queries: Tensor | Sequence[int] | slice = slice(None),
    **keywords: Any,
) -> Tensor:
    """What `attention` multiplies v by, under the same keywords, less those for its results. Differentiable.

    Args:
        queries: the places of the queries that are wanted. Memory grows with their number times the keys.

    Returns:
        float32 [batch, heads, queries, keys]. With "thd" the last two count within each sequence, up to
        `max_seqlen_q` and `max_seqlen_kv`, which on a GPU must then cover it. Without those, the call waits
        for the device to learn the longest.
    """
    for name in ("out", "return_lse", "return_max_logit"):
        if name in keywords:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    if keywords.get("dropout_p") and keywords.get("rng_state") is None and isinstance(q, Tensor):
        keywords["rng_state"] = draw_rng_state(q.device)
    v = k[..., :WIDEST_V] if isinstance(k, Tensor) and k.shape[-1:] > (WIDEST_V,) else k
    with torch.no_grad():
        out = attention(q, k, v, **keywords)  # checks the call
    call: dict[str, Any] = {**DEFAULTS, **keywords, "q": q, "k": k}
    call["window_left"], call["window_right"] = window_sides(call.get("window"))
    call |= with_plain_numbers({name: call[name] for name in DEFAULTS})

    (room_q, cut_q), (room_kv, cut_kv) = _room(call, "q"), _room(call, "kv")
    tokens_q, tokens_k = _unfused.spread(call, "q", room_q), _unfused.spread(call, "k", room_kv)
    places = torch.arange(tokens_q.ids.shape[1], device=q.device)
    rows = places[queries if isinstance(queries, slice) else _as_index(queries)].reshape(-1)
    result = _unfused.softmax(call, tokens_q, tokens_k, rows)[0]
    if p := call["dropout_p"]:
        keep = dropout_mask((*result.shape[:2], len(places), result.shape[3]), p, call["rng_state"])
        result = result * keep[:, :, rows] * (1 / (1 - p) if p < 1 else 0)

    # On a GPU, what the host could not check gives NaN, as it does in `out`.
    bad = _unfused.spread(call | {"q": out[..., :1]}, "q", room_q).values[:, :, rows].isnan()
    return result.masked_fill(bad | cut_q | cut_kv, math.nan)


def _as_index(queries: Tensor | Sequence[int]) -> Tensor:
    index = torch.as_tensor(queries)
    if index.is_floating_point() and index.numel():
        raise TypeError(f"queries has elements of type {index.dtype}; they must be integers")
    return index if index.dtype == torch.bool else index.long()


def _room(call: dict[str, Any], side: str) -> tuple[int, Tensor | bool]:
    """The length to which packed sequences are padded, and which sequences are longer than that."""
    if (offsets := call.get(f"cu_seqlens_{side}")) is None or len(offsets) == 1:
        return 0, False
    lengths = offsets.diff() if call.get(f"seqlens_{side}") is None else call[f"seqlens_{side}"]
    room = call.get(f"max_seqlen_{side}") or 0
    if not room or lengths.is_cpu:
        room = max(room, int(lengths.max()))
    return room, lengths[:, None, None, None] > room
