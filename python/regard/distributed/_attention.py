"""The public call."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from regard._abi import Unsupported
from regard._keywords import Keywords
from regard._options import Options, choice
from regard.distributed._agreement import agreeing, place_in
from regard.distributed._ring import Ring, ring_attention
from regard.distributed._split import Split
from regard.distributed._ulysses import ulysses_attention
from regard.torch._attention import read_arguments
from regard.torch._dropout import draw_rng_state
from regard.torch._launch import Tensors, explain_launch

_SEGMENTS = ("segment_ids_q", "segment_ids_kv", "segment_pos_q", "segment_pos_kv")
_PACKING = ("cu_seqlens_q", "cu_seqlens_kv", "page_table")
_REFUSED = {
    "ring": (*_PACKING, "mask", "bias", "seqlens_q", "seqlens_kv", "segment_pos_q", "segment_pos_kv"),
    "ulysses": _PACKING,
}


class DistributedKeywords(Keywords[Tensor], total=False):
    group: ProcessGroup | None
    strategy: str
    length: int | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[DistributedKeywords],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **keywords: Unpack[DistributedKeywords]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    strategy: str = "ring",
    length: int | None = None,
    return_lse: bool = False,
    **keywords: Unpack[Keywords[Tensor]],
) -> Tensor | tuple[Tensor, Tensor]:
    """Self-attention over a sequence that `shard` has split. All ranks must call it, and its backward.

    Args:
        q, k, v: this rank's shards. Segment ids and positions are shards too, and other tensors are whole.
        group: the ranks that hold the sequence. By default all do.
        strategy: "ring" or "ulysses". docs/distributed.md compares them.
        length: the sequence's real length, where `shard` has padded it.
        return_lse, keywords: as for `regard.torch.attention`.

    Returns:
        This rank's shard of `out`, or of `(out, lse)`. The gradient of `sinks` or `bias` is this rank's
        share, to be summed over the ranks like that of any other parameter.

    Raises:
        TypeError, ValueError: on all ranks, for bad input on any, for arguments that differ between ranks,
            and for an option that the strategy does not take.
    """
    outputs = _attend(group, strategy, length, return_lse, (q, k, v, keywords))
    return (outputs[0], outputs[1]) if return_lse else outputs[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    group: ProcessGroup | None, strategy: str, length: int | None, return_lse: bool, call: Sequence[Any]
) -> Sequence[Tensor]:
    _, ranks = place_in(group)
    with agreeing(group) as arguments:
        options, tensors = read_arguments(*call)
        _check_strategy(strategy, options, tensors)
        split = _read_split(options.layout, tensors, ranks, length)
        _check_whole_call(strategy, split, options, tensors)
        arguments.update(strategy=strategy, return_lse=bool(return_lse), **tensors, **options._asdict())
        arguments["length"] = split.length
        if "rng_state" in tensors:
            arguments["rng_state"] = tensors["rng_state"].tolist()

    if options.dropout_p and "rng_state" not in tensors:
        tensors["rng_state"] = draw_rng_state(tensors["q"].device)
        dist.broadcast(tensors["rng_state"], group=group, group_src=0)
    # Segments cost a few bytes a token, so every rank has them whole.
    tensors |= {name: split.gather(tensors[name], 1, group) for name in _SEGMENTS if name in tensors}
    if strategy == "ulysses":
        return ulysses_attention(group, split, options, tensors, return_lse)
    ids = tensors.get("segment_ids_q")
    if ids is not None and (ids != tensors["segment_ids_kv"]).any():
        raise ValueError("segment_ids_kv differs from segment_ids_q; strategy 'ring' needs them equal")
    return ring_attention(Ring.over(group), split, options, tensors, ids)


def _check_strategy(strategy: str, options: Options, tensors: Tensors) -> None:
    choice("strategy", strategy, tuple(_REFUSED))
    choice("layout", options.layout, ("bshd", "bhsd", "sbhd"))
    for name in _REFUSED[strategy]:
        if name in tensors:
            remedy = "pack documents with segment ids" if name in _PACKING else "'ulysses' does"
            raise ValueError(f"{name} is given, but strategy {strategy!r} does not take it; {remedy}")
    if strategy == "ring" and (options.backend or os.environ.get("REGARD_BACKEND")) == "reference":
        raise ValueError(
            "backend is 'reference', which normalises each block alone; strategy 'ring' cannot use it"
        )
    if "alibi_slopes" in tensors and tensors["alibi_slopes"].requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("attention has no gradient for alibi_slopes; detach them")


def _token_axes(layout: str, tensors: Tensors) -> dict[str, int]:
    """The sequence axis of each input that is a shard."""
    return dict.fromkeys("qkv", layout.index("s")) | {name: 1 for name in _SEGMENTS if name in tensors}


def _read_split(layout: str, tensors: Tensors, ranks: int, length: int | None) -> Split:
    tokens = None
    for name, axis in _token_axes(layout, tensors).items():
        shape, rank = list(tensors[name].shape), 2 if name in _SEGMENTS else 4
        if len(shape) != rank:
            raise ValueError(f"{name} has shape {shape}; it must have {rank} axes")
        tokens = shape[axis] if tokens is None else tokens
        if shape[axis] != tokens:
            raise ValueError(
                f"{name} has {shape[axis]} tokens and q {tokens}; both must be this rank's shard"
            )
    return Split.of_shards("q", tokens or 0, ranks, length)


def _check_whole_call(strategy: str, split: Split, options: Options, tensors: Tensors) -> None:
    """Refuses what one device would refuse, before any rank has begun to wait for another."""
    whole = dict(tensors)
    for name, axis in _token_axes(options.layout, tensors).items():
        shape = list(tensors[name].shape)
        shape[axis] = split.length
        whole[name] = tensors[name].new_empty(()).expand(shape)
    explanation = explain_launch(options, whole, ("out",))
    if explanation.backend is None:
        raise Unsupported(str(explanation))
    heads = tensors["q"].shape[options.layout.index("h")]
    if strategy == "ulysses" and heads % split.ranks:
        raise ValueError(
            f"q has {heads} heads; strategy 'ulysses' needs a multiple of the {split.ranks} ranks"
        )
