"""A stand-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
from collections.abc import Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from regard._arguments import Options
from regard._renaming import rename
from regard.torch._attention import attend_as_given
from regard.torch._autograd import attend
from regard.torch._jagged import attend_jagged
from regard.torch._private import is_any_autocast_enabled
from regard.torch._refusals import not_a_tensor
from regard.torch._scalars import plain

_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "attn_mask",
    "bias": "attn_mask",
    "causal": "is_causal",
}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function, with its conventions.

    Tensors are [..., heads, tokens, dim], and their leading axes broadcast. `is_causal` starts at the top
    left. A boolean `attn_mask` is true where a key is visible, and any other is added to the scores.
    """
    options = {
        "layout": "bhsd",
        "align": "top_left",
        "causal": is_causal,
        "scale": scale,
        "dropout_p": dropout_p,
    }
    return attend_as_pytorch(query, key, value, attn_mask, options, enable_gqa)


@torch.fx.wrap
def attend_as_pytorch(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, options: Options, enable_gqa: bool
) -> Tensor:
    """Attention on tensors that follow PyTorch's conventions, with errors in PyTorch's names."""
    if type(options["dropout_p"]) is not float or type(options["scale"]) not in (float, NoneType):
        options = {**options, "scale": plain(options["scale"]), "dropout_p": plain(options["dropout_p"])}
    try:
        if attn_mask is None and _need_no_broadcast(query, key, value, enable_gqa):
            run = attend_as_given if options["dropout_p"] or is_any_autocast_enabled() else attend
            return run(options, {"q": query, "k": key, "v": value}, False)[0]
        return _translate(query, key, value, attn_mask, options, enable_gqa)
    except (TypeError, ValueError) as error:
        rename(error, _NAMES)
        raise


def _translate(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, options: Options, enable_gqa: bool
) -> Tensor:
    """The general case: jagged tensors, masks, broadcasting, and other than four axes."""
    if isinstance(query, Tensor) and query.layout == torch.jagged:
        numbers = options["dropout_p"], options["causal"], options["scale"]
        return attend_jagged(query, key, value, attn_mask, *numbers, enable_gqa)
    shapes = _shape("query", query), _shape("key", key), _shape("value", value)
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise not_a_tensor("attn_mask", attn_mask)
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # from torch.nn.attention.bias, with no data
        if options["causal"]:
            raise ValueError("is_causal is true and attn_mask is a CausalBias; give only one")
        align = "bottom_right" if attn_mask.variant.name == "LOWER_RIGHT" else "top_left"
        attn_mask, options = None, {**options, "causal": True, "align": align}
    if _need_no_broadcast(query, key, value, enable_gqa):
        return _attend_4d(query, key, value, attn_mask, options)

    given_rank = max(map(len, shapes))
    if attn_mask is not None and attn_mask.dim() > given_rank:
        raise ValueError(f"attn_mask has shape {list(attn_mask.shape)}, with more axes than the scores")
    rank = max(given_rank, 4)
    q, k, v = _broadcast(_with_rank(query, rank), _with_rank(key, rank), _with_rank(value, rank), enable_gqa)
    mask = None if attn_mask is None else _with_rank(attn_mask, rank)
    if mask is not None and any(m != 1 and m != n for m, n in zip(mask.shape[:-3], q.shape, strict=False)):
        scores = [*q.shape[rank - given_rank : -1], k.shape[-2]]
        raise ValueError(f"attn_mask has shape {list(attn_mask.shape)}, but must broadcast to {scores}")
    out = _attend(q, k, v, mask, options)
    return out if rank == given_rank else out.reshape(out.shape[rank - given_rank :])


def _shape(name: str, tensor: Tensor) -> torch.Size:
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, unless all three are jagged")
    shape = tensor.shape
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {list(shape)}; it must be [..., tokens, dim]")
    return shape


def _need_no_broadcast(query: Any, key: Any, value: Any, enable_gqa: bool) -> Any:
    """Whether the three are dense with four axes, and Regard takes their batches and heads as they are."""
    for tensor in (query, key, value):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            return False
    q, k, v = query.shape, key.shape, value.shape
    same_batch = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0]
    return same_batch and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> Sequence[Tensor]:
    """Gives all three one batch shape, and k and v one number of heads, which divides q's."""
    if q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q, k, v
    grouped = -3 if enable_gqa else -2
    try:
        leading = torch.broadcast_shapes(q.shape[:grouped], k.shape[:grouped], v.shape[:grouped])
    except RuntimeError:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise ValueError(
            f"query, key and value have shapes {shapes}, which do not broadcast with enable_gqa={enable_gqa}"
        ) from None
    q = q.expand(*leading, *q.shape[grouped:])
    if k.shape[-3] != v.shape[-3]:
        heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (
            t.unsqueeze(-3).expand(*t.shape[:-2], heads // (t.shape[-3] or 1), -1, -1).flatten(-4, -3)
            for t in (k, v)
        )
    return q, k.expand(*q.shape[:-3], -1, -1, -1), v.expand(*q.shape[:-3], -1, -1, -1)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """Folds any number of batch axes into one."""
    batch = q.shape[:-3]
    if len(batch) == 1:
        return _attend_4d(q, k, v, mask, options)
    if mask is not None and mask.shape[:-3] != batch and mask.shape[:-3].numel() != 1 and batch[0] > 0:
        # With the batch axes joined, this mask would have to be copied for each entry that shares it.
        masks = mask.expand(batch[0], *mask.shape[1:])
        return torch.stack([_attend(*part, options) for part in zip(q, k, v, masks, strict=True)])
    q, k, v = (tensor.flatten(0, -4) for tensor in (q, k, v))
    joined = None if mask is None else mask.flatten(0, -4)[: q.shape[0]]  # an empty batch takes none of it
    return torch.unflatten(_attend(q, k, v, joined, options), 0, batch)


def _attend_4d(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    tensors = {"q": q, "k": k, "v": v}
    if mask is not None:
        tensors["mask" if mask.dtype == torch.bool else "bias"] = mask
    return attend_as_given(options, tensors, return_lse=False)[0]
