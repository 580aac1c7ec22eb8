"""TransformerEngine's context parallelism, on the ring and Ulysses of `regard.distributed`.

TransformerEngine cuts a padded batch as `regard.distributed.shard` does, and cuts each packed sequence in
that way. As in TransformerEngine, ranks do not compare their arguments, so a call never waits for the device.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed import ProcessGroup

from regard._arguments import DEFAULTS, Options, choice
from regard.distributed._ring import Ring, ring_attention
from regard.distributed._split import Split
from regard.distributed._ulysses import Attend, ulysses_attention
from regard.torch._autograd import attend, with_determinism
from regard.torch._launch import Tensors
from regard.torch._private import assert_async
from regard.transformer_engine.pytorch._sequences import ids_within

Groups = ProcessGroup | Sequence[ProcessGroup]
_SIDES = ("q", "kv")


def larger_than_one(groups: Groups) -> list[ProcessGroup]:
    return [group for group in (groups if isinstance(groups, Sequence) else [groups]) if group.size() > 1]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_in_parallel(
    groups: Groups, comm_type: str, options: Options, tensors: Tensors, with_max: bool
) -> list[Tensor]:
    """`attend` over the ranks of `groups`.

    q, k, v and the rows of a mask or bias are this rank's. All else describes the whole sequences.
    """
    heads_group, ring_group = _roles(groups, comm_type)
    head_ranks, ring_ranks = (1 if group is None else group.size() for group in (heads_group, ring_group))
    layout, options = options["layout"], DEFAULTS | with_determinism(options)
    tokens = tensors["q"].shape[layout.replace("t", "s").index("s")]
    split = Split.of_shards("query_layer", tokens, head_ranks * ring_ranks, None)
    _check(split, head_ranks, layout, tensors)
    if layout == "thd":
        tensors = _as_one_row(split, options, tensors)
        options |= {"layout": "bshd", "max_seqlen_q": None, "max_seqlen_kv": None, "align": None}
    elif ring_group is not None and ("seqlens_q" in tensors or "segment_ids_q" in tensors):
        tensors = _with_positions(split, options, tensors)
        options |= {"align": None}

    inner: Attend = attend
    if ring_group is not None:
        inner = partial(
            ring_attention, Ring.over(ring_group), Split(ring_ranks, split.chunk * head_ranks, split.length)
        )
        options["partial_keys"] = True
    if heads_group is None:
        out, *rest = inner(options, tensors, False, with_max)
    else:  # the tokens that an all-to-all brings together are a shard for the ring
        part = Split(head_ranks, split.chunk, tokens * head_ranks)
        if "mask" in tensors and tensors["mask"].shape[2] > 1:
            tensors = tensors | {"mask": part.gather(tensors["mask"], 2, heads_group)}
        out, *rest = ulysses_attention(heads_group, part, options, tensors, False, with_max, inner)
    return [out[0] if layout == "thd" else out, *rest]


def _roles(groups: Groups, comm_type: str) -> list[ProcessGroup | None]:
    """The group for the all-to-all and the group for the ring, or None. The ring also serves "all_gather"."""
    choice("cp_comm_type", comm_type, ("p2p", "all_gather", "a2a", "a2a+p2p"))
    if not isinstance(groups, Sequence) and comm_type != "a2a+p2p":
        return [groups, None] if comm_type == "a2a" else [None, groups]
    if not isinstance(groups, Sequence) or len(groups) != 2 or comm_type != "a2a+p2p":
        raise ValueError("cp_group must be two groups with cp_comm_type 'a2a+p2p', and otherwise one")
    return [group if group.size() > 1 else None for group in groups]


def _check(split: Split, head_ranks: int, layout: str, tensors: Tensors) -> None:
    q, tokens = tensors["q"], 2 * split.chunk
    for name in "kv":
        if (shape := tensors[name].shape)[:-2] != q.shape[:-2] or q.dim() != len(layout):
            raise ValueError(
                f"{name} has shape {list(shape)} and query_layer {list(q.shape)}; "
                f"context parallelism needs the same tokens in both, as {layout!r}"
            )
    if q.shape[-2] % head_ranks:
        raise ValueError(
            f"q has {q.shape[-2]} heads; an all-to-all needs a multiple of its {head_ranks} ranks"
        )
    for name in ("segment_ids_q", "segment_ids_kv"):
        if name in tensors and (covered := tensors[name].shape[1]) != split.length:
            raise ValueError(f"attention_mask has {covered} tokens; it must have all ranks' {split.length}")
    if "bias" in tensors and (
        head_ranks > 1 or tensors.keys() & {"seqlens_q", "segment_ids_q", "cu_seqlens_q"}
    ):
        raise ValueError("bias is given; context parallelism takes it with no all-to-all and no padding type")
    for name in ("mask", "bias"):
        if name in tensors and tensors[name].shape[2:] not in ((1, split.length), (tokens, split.length)):
            raise ValueError(
                f"{name} has shape {list(tensors[name].shape)}; it must have four axes, and end in this "
                f"rank's {tokens} queries or 1, and all {split.length} keys"
            )


def _with_positions(split: Split, options: Options, tensors: Tensors) -> Tensors:
    """Turns lengths or padding masks into segment ids and positions, which the ring takes."""
    tensors, places = dict(tensors), []
    for side in _SIDES:
        ids = tensors.get(f"segment_ids_{side}")
        if ids is None:
            lengths = tensors.pop(f"seqlens_{side}")
            assert_async(
                ((lengths >= 0) & (lengths <= split.length)).all(), f"cu_seqlens_{side} does not fit"
            )
            ids = ids_within(lengths, split.length)
        places.append((ids, ids.cumsum(1) - 1, ids.sum(1, keepdim=True)))
    return tensors | _segments(options, *places)


def _as_one_row(split: Split, options: Options, tensors: Tensors) -> Tensors:
    """Packed sequences as segments, in the order in which `split` would join the shards."""
    tensors = tensors | {name: tensors[name][None] for name in "qkv"}
    given = [(tensors.pop(f"cu_seqlens_{side}"), tensors.pop(f"seqlens_{side}", None)) for side in _SIDES]
    queries = _places(split, "q", *given[0])
    same = all(ours is theirs for ours, theirs in zip(*given, strict=True))
    return tensors | _segments(options, queries, queries if same else _places(split, "kv", *given[1]))


def _places(split: Split, side: str, starts: Tensor, lengths: Tensor | None) -> tuple[Tensor, ...]:
    """Each token's segment id (0 for padding), its position, and its sequence's length, for all ranks."""
    ranks, slots = split.ranks, starts.diff()
    lengths = slots if lengths is None else lengths
    fits = ((lengths >= 0) & (lengths <= slots)).all() & (starts[0] >= 0) & (starts[-1] <= split.length)
    assert_async(
        fits & (starts % (2 * ranks) == 0).all(),
        f"cu_seqlens_{side}_padded must give each sequence room, in multiples of {2 * ranks} tokens",
    )
    token = torch.arange(2 * split.chunk, device=starts.device)
    rank = torch.arange(ranks, device=starts.device)[:, None]
    sequence = torch.searchsorted(starts[1:-1] // ranks, token, right=True)
    offset, chunk = token - starts[sequence] // ranks, slots[sequence] // (2 * ranks)
    position = offset + chunk * torch.where(offset < chunk, rank, 2 * ranks - 2 - rank)
    real = (offset >= 0) & (offset < 2 * chunk) & (position < lengths[sequence])
    by_rank = torch.stack([real * (sequence + 1), position, lengths[sequence].expand_as(position)])
    return tuple(split.collect(by_rank.view(3, 2 * ranks, split.chunk).unbind(1), 1).split(1))


def _segments(options: Options, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Tensors:
    """Segment ids and positions. For a bottom-right diagonal, positions count from each sequence's end."""
    segments = {}
    for side, (ids, positions, lengths) in zip(_SIDES, (queries, keys), strict=True):
        segments[f"segment_ids_{side}"] = ids
        segments[f"segment_pos_{side}"] = positions if options["align"] == "top_left" else positions - lengths
    return segments


class SumGradient(Function):
    """The tensor in float32. Its gradient is summed over the groups."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: Sequence[ProcessGroup]) -> Tensor:
        ctx.groups = groups
        return tensor.to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a term that ranks share has no second derivative")
        total = gradient.clone()
        for group in ctx.groups:
            dist.all_reduce(total, group=group)
        return total, None
