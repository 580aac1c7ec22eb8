"""Attention's weights in plain tensor operations, for those who need the whole matrix.

A call is given as its arguments by name, which the library has already found valid. Whatever its layout, it
is first spread out to [batch, tokens, heads, dim].
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Call = Mapping[str, Any]

_BLOCK = 128  # REGARD_BLOCK_TOKENS


class Tokens(NamedTuple):
    """q, k or v as a padded batch."""

    values: Tensor
    """float32 [batch, heads, tokens, dim], with zeros for padding."""
    ids: Tensor
    """[batch, tokens]: each one's segment, or 0 for padding."""
    lengths: Tensor
    """[batch], each sequence's tokens, counting those of segment 0."""


def spread(call: Call, name: str, room: int) -> Tokens:
    """Makes a padded batch of q, k or v, times its descale. With `thd`, each sequence gets `room` tokens."""
    side = "q" if name == "q" else "kv"
    values, lengths, table = call[name].float(), call.get(f"seqlens_{side}"), call.get("page_table")
    if side == "kv" and table is not None:
        pool = values if values.shape[0] else values.new_zeros(1, *values.shape[1:])
        values = pool[table.clamp(0, pool.shape[0] - 1)].flatten(1, 2)
    elif call["layout"] == "thd":
        starts, ends = call[f"cu_seqlens_{side}"][:-1], call[f"cu_seqlens_{side}"][1:]
        lengths = ends - starts if lengths is None else lengths
        places = starts[:, None] + torch.arange(room, device=values.device)
        values = F.pad(values, (0, 0, 0, 0, 0, 1))[places.clamp(max=values.shape[0])]
    else:
        values = values.permute([call["layout"].index(axis) for axis in "bshd"])

    if (descale := call.get(f"{name}_descale")) is not None:
        descale = descale[(None,) * (2 - descale.dim())]
        values = values * descale.repeat_interleave(values.shape[2] // descale.shape[1], 1)[:, None, :, None]
    ids = call.get(f"segment_ids_{side}")
    batch, tokens = values.shape[:2]
    ids = values.new_ones(batch, tokens, dtype=torch.int32) if ids is None else _fit(ids, 1, tokens)
    lengths = ids.new_full((batch,), tokens) if lengths is None else lengths
    ids = ids * (torch.arange(tokens, device=ids.device) < lengths[:, None])
    return Tokens(values.masked_fill(ids[..., None, None] == 0, 0).transpose(1, 2), ids, lengths)


def softmax(call: Call, q: Tokens, k: Tokens, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights [batch, heads, rows, keys] of the queries at `rows`, their lse and their largest score."""
    distance, real = _distance(call, q, k, rows)[:, None], q.ids[:, None, rows, None] != 0
    x = torch.where(_visible(call, q, k, rows, distance), _scores(call, q, k, rows, distance), -math.inf)
    sinks = x.new_full((1,), -math.inf) if call.get("sinks") is None else call["sinks"].float()
    sinks = torch.where(real, sinks[:, None, None], -math.inf).expand(*x.shape[:-1], 1)
    largest = F.pad(x.detach(), (0, 1), value=-math.inf).amax(-1)  # the padding is for a call with no keys
    peak = torch.maximum(largest[..., None], sinks.detach())
    empty = peak == -math.inf
    peak = peak.masked_fill(empty, 0)
    terms = (x - peak).exp()
    total = (terms.sum(-1, keepdim=True) + (sinks - peak).exp()).masked_fill(empty, 1)
    return terms / total, (peak + total.log()).masked_fill(empty, -math.inf)[..., 0], largest


def product(by_query_head: Tensor, by_kv_head: Tensor) -> Tensor:
    """A matrix product in which groups of query heads share a key-value head."""
    groups = by_kv_head.shape[1], by_query_head.shape[1] // (by_kv_head.shape[1] or 1)
    return (torch.unflatten(by_query_head, 1, groups) @ by_kv_head[:, :, None]).flatten(1, 2)


def _scores(call: Call, q: Tokens, k: Tokens, rows: Tensor, distance: Tensor) -> Tensor:
    if call.get("score_function"):
        raise NotImplementedError("score_function is given, but neither `weights` nor ONNX takes it")
    scale = q.values.shape[-1] ** -0.5 if call.get("scale") is None else call["scale"]
    x: Tensor = product(q.values[:, :, rows], k.values.mT) * scale
    if (cap := call.get("softcap")) is not None:
        x = cap * (x / cap).tanh()
    if (bias := call.get("bias")) is not None:
        x = x + _of_rows(bias, q, k, rows)
    if (table := call.get("relative_bias")) is not None:
        queries = call["q"].shape[call["layout"].replace("t", "s").index("s")]
        places = torch.arange(k.ids.shape[1], device=rows.device) - rows[:, None] + queries - 1
        table = table[(None,) * (3 - table.dim())]
        x = x + table[:, :, places.clamp(0, table.shape[2] - 1)]
    if (slopes := call.get("alibi_slopes")) is not None:
        x = x - slopes.float()[..., None, None] * distance.abs()
    return x


def _visible(call: Call, q: Tokens, k: Tokens, rows: Tensor, distance: Tensor) -> Tensor:
    ids = q.ids[:, rows, None]
    visible = ((ids == k.ids[:, None]) & (ids != 0))[:, None]
    if (mask := call.get("mask")) is not None:
        visible = visible & _of_rows(mask, q, k, rows)
    if (drafts := call.get("draft_mask")) is not None and drafts.numel():
        visible = visible & _on_own_branch(drafts, q, k, rows)[:, None]
    if call.get("block_indices") is not None:
        visible = visible & _in_listed_blocks(call, rows, torch.arange(k.ids.shape[1], device=rows.device))
    if (left := call.get("window_left")) is not None:
        visible = visible & (distance >= -left)
    if (right := 0 if call.get("causal") else call.get("window_right")) is not None:
        visible = visible & (distance <= right)
    return visible


def _of_rows(tensor: Tensor, q: Tokens, k: Tokens, rows: Tensor) -> Tensor:
    """The part of a mask or a bias that belongs to the queries at `rows`."""
    return _fit(_fit(tensor[(None,) * (4 - tensor.dim())], 2, q.ids.shape[1]), 3, k.ids.shape[1])[:, :, rows]


def _in_listed_blocks(call: Call, rows: Tensor, keys: Tensor) -> Tensor:
    """[batch or 1, heads or 1, rows, keys]: what a block-sparse mask leaves visible."""

    def of_rows(table: Tensor) -> Tensor:
        return table[:, :, (rows // _BLOCK).clamp(max=table.shape[2] - 1), :, None]

    blocks = torch.arange((keys.shape[0] + _BLOCK - 1) // _BLOCK, device=keys.device)
    listed = of_rows(call["block_indices"]) == blocks
    visible = listed.any(3)[..., keys // _BLOCK]
    if (masks := call.get("block_masks")) is None:
        return visible
    numbers = ((of_rows(call["block_mask_indices"]) + 1) * listed).sum(3)[..., keys // _BLOCK]
    masks = torch.cat([masks.new_ones(1, _BLOCK, _BLOCK), masks])  # the first is that of a whole block
    return visible & masks[numbers.clamp(0, masks.shape[0] - 1), rows[:, None] % _BLOCK, keys % _BLOCK]


def _on_own_branch(drafts: Tensor, q: Tokens, k: Tokens, rows: Tensor) -> Tensor:
    """[batch, rows, keys]: what a draft mask leaves visible."""
    size = drafts.shape[-1]
    draft = torch.arange(k.ids.shape[1], device=rows.device) - (k.lengths - q.lengths)[:, None, None]
    entries = torch.arange(len(q.lengths), device=rows.device)[:, None, None]
    shown = drafts.expand(len(q.lengths), size, size)[
        entries, rows.clamp(max=size - 1)[:, None], draft.clamp(0, size - 1)
    ]
    return shown | (draft < 0) | (q.lengths > size)[:, None, None]


def _distance(call: Call, q: Tokens, k: Tokens, rows: Tensor) -> Tensor:
    """[batch, rows, keys]: how far each key lies to the right of the query's diagonal."""
    if call.get("segment_pos_q") is not None:
        i = _fit(call["segment_pos_q"], 1, q.ids.shape[1])[:, rows, None]
        return _fit(call["segment_pos_kv"], 1, k.ids.shape[1])[:, None] - i.long()
    # Each segment is one run of tokens. Its diagonal joins the starts of the two sides' runs, or their ends.
    queries, keys = ((q.ids[:, rows, None] == side.ids[:, None]).long() for side in (q, k))
    shift = (keys.cumsum(-1) == 0).sum(-1) - (queries.cumsum(-1) == 0).sum(-1)
    if call.get("shift") is not None:
        shift = shift + call["shift"]
    elif call.get("align") != "top_left":
        shift = shift + keys.sum(-1) - queries.sum(-1)
    return torch.arange(k.ids.shape[1], device=rows.device) - (rows + shift)[..., None]


def _fit(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cuts an axis to `size`, or extends it by repeating its last entry.

    The axis may be broadcast, and with `thd` it need only cover the longest sequence.
    """
    return tensor.index_select(
        axis, torch.arange(size, device=tensor.device).clamp(max=tensor.shape[axis] - 1)
    )
