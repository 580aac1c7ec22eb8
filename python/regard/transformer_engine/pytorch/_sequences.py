"""Translates TransformerEngine's masks and `cu_seqlens` to Regard's lengths, offsets and segment ids."""

import torch
from torch import Tensor

from regard.torch._launch import Tensors
from regard.transformer_engine.pytorch._conventions import MaskType

Mask = Tensor | tuple[Tensor, Tensor] | None
Pair = tuple[Tensor | None, Tensor | None]
"""For the queries and for the keys."""


def padded(kind: MaskType, cross: bool, hidden: Mask, sums: Pair) -> Tensors:
    """The tensors for a padded batch. `sums` are the cumulative real lengths, and win over the mask."""
    sums_q, sums_kv = sums
    if sums_q is not None and sums_kv is not None:
        lengths = sums_q.diff()
        return {"seqlens_q": lengths, "seqlens_kv": lengths if sums_kv is sums_q else sums_kv.diff()}
    if hidden is None:
        raise ValueError(f"attn_mask_type is {kind.name!r}, which needs attention_mask or both cu_seqlens")
    if cross and isinstance(hidden, Tensor):
        raise TypeError(
            "attention_mask is one tensor; attention_type 'cross' needs the queries' and the keys'"
        )
    # Counting the mask into lengths, as cuDNN's path in TransformerEngine does, is wrong for left padding.
    hidden_q, hidden_kv = (hidden, hidden) if isinstance(hidden, Tensor) else hidden
    ids = _segment_ids(hidden_q, sums_q)
    same = hidden_kv is hidden_q and sums_kv is sums_q
    return {"segment_ids_q": ids, "segment_ids_kv": ids if same else _segment_ids(hidden_kv, sums_kv)}


def ids_within(lengths: Tensor, tokens: int) -> Tensor:
    """1 for each sequence's first tokens, and 0 for its padding."""
    return (torch.arange(tokens, device=lengths.device) < lengths[:, None]).int()


def packed(kind: MaskType, sums: Pair, starts: Pair) -> Tensors:
    """The tensors for "thd". `starts` are the padded offsets, for sequences with gaps between them."""
    (sums_q, sums_kv), (starts_q, starts_kv) = sums, starts
    if not kind.padding:
        raise ValueError(f"attn_mask_type is {kind.name!r}; qkv_format 'thd' needs a padding type")
    if sums_q is None or sums_kv is None:
        raise ValueError("qkv_format is 'thd', which needs cu_seqlens_q and cu_seqlens_kv")
    tensors = {"cu_seqlens_q": sums_q, "cu_seqlens_kv": sums_kv}
    if starts_q is not None and starts_q is not sums_q:
        tensors["cu_seqlens_q"], tensors["seqlens_q"] = starts_q, sums_q.diff()
    if starts_kv is not None and starts_kv is not sums_kv:
        lengths = tensors.get("seqlens_q") if sums_kv is sums_q else None
        tensors["cu_seqlens_kv"] = starts_kv
        tensors["seqlens_kv"] = sums_kv.diff() if lengths is None else lengths
    return tensors


def visible(kind: MaskType, hidden: Mask) -> Tensor:
    """Regard's mask. It applies beside a causal type too, as in TransformerEngine's unfused back end."""
    if not isinstance(hidden, Tensor) or hidden.dtype != torch.bool or hidden.dim() != 4:
        given = (
            f"{hidden.dtype} {list(hidden.shape)}" if isinstance(hidden, Tensor) else type(hidden).__name__
        )
        raise TypeError(f"attention_mask is {given}; {kind.name!r} needs None, or a boolean one of four axes")
    return ~hidden


def _segment_ids(hidden: Tensor, sums: Tensor | None) -> Tensor:
    shape = hidden.shape
    if len(shape) != 4 or shape[1] != 1 or shape[2] != 1 or hidden.dtype != torch.bool:
        raise ValueError(
            f"attention_mask is {hidden.dtype} {list(shape)}; a padding type needs a boolean [b, 1, 1, s]"
        )
    if sums is not None:
        return ids_within(sums.diff(), shape[3])
    return hidden.logical_not().view(shape[0], shape[3]).int()
