"""The public call: it checks the arguments on all ranks, and then runs the ring or Ulysses."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from regard._arguments import ARGUMENTS, INPUTS, Options, choice
from regard._native import Unsupported
from regard._origins import at_origin
from regard._reports import explain_call
from regard.distributed._agreement import agreeing, place_in
from regard.distributed._ring import Ring, ring_attention
from regard.distributed._split import Split, require_hidden_padding, token_axis
from regard.distributed._ulysses import ulysses_attention
from regard.torch._attention import largest_by_head, read_arguments
from regard.torch._autograd import attend, gradients_of, needs_backward
from regard.torch._dropout import draw_rng_state
from regard.torch._launch import Tensors

# The inputs that pack or page tokens. The letters are roles of axes; see src/semantics/arguments.hpp.
_PACKING = {name for name in INPUTS if set(ARGUMENTS[name].axes) & set("op")}
# These inputs are indexed by a token's place, so a block of the ring cannot take them unchanged.
_PLACED = {
    name for name in INPUTS if set(ARGUMENTS[name].axes) & set("ijmtcf") or ARGUMENTS[name].types == "indices"
}
_REFUSED = {
    "ring": _PLACED - {"q", "k", "v", "segment_ids_q", "segment_ids_kv"} | {"score_function"},
    "ulysses": _PACKING,
}


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    **keywords: Any,
) -> Tensor: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    strategy: str = "ring",
    length: int | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, ...]:
    """Self-attention over a sequence that `shard` has split. All ranks must call it, and its backward.

    Args:
        q, k, v: this rank's shards. Segment ids and positions are shards too, and other tensors are whole.
        group: the ranks that hold the sequence. By default all do.
        strategy: "ring" or "ulysses". docs/distributed.md compares them.
        length: the sequence's real length. It is required where the shards may be padded.
        return_lse, return_max_logit, keywords: as for `regard.torch.attention`.

    Returns:
        This rank's shards of `out` and `lse`, and the whole sequence's max logit. The gradient of a whole
        tensor, such as `sinks` or `bias`, is this rank's share. Sum it over the ranks like a parameter's.

    Raises:
        TypeError, ValueError: on all ranks, for bad input on any, for arguments that differ between ranks,
            and for an option that the strategy does not take.
    """
    outputs = list(
        _attend(group, strategy, length, (bool(return_lse), bool(return_max_logit)), (q, k, v, keywords))
    )
    if return_max_logit:
        outputs[-1] = largest_of_all(outputs[-1], [group])
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def largest_of_all(max_scores: Tensor, groups: Sequence[ProcessGroup | None]) -> Tensor:
    """Each head's largest score over the queries of all ranks."""
    largest = largest_by_head(max_scores.detach())
    for group in groups:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return largest


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    group: ProcessGroup | None,
    strategy: str,
    length: int | None,
    returns: tuple[bool, bool],
    call: Sequence[Any],
) -> Sequence[Tensor]:
    _, ranks = place_in(group)
    with agreeing(group) as arguments:
        options, tensors = read_arguments(*call)
        _check_strategy(strategy, options, tensors)
        options["partial_keys"] = strategy == "ring"
        axes = {name: axis for name in tensors if (axis := token_axis(name, options["layout"])) is not None}
        split = _read_split(tensors, axes, ranks, length)
        _check_whole_call(strategy, split, options, tensors, axes)
        arguments.update(
            strategy=strategy, return_lse=returns[0], return_max_logit=returns[1], **tensors, **options
        )
        arguments["length"] = split.length
        if "rng_state" in tensors:
            arguments["rng_state"] = tensors["rng_state"].tolist()

    if options["dropout_p"] and "rng_state" not in tensors:
        tensors["rng_state"] = draw_rng_state(tensors["q"].device)
        dist.broadcast(tensors["rng_state"], group=group, group_src=0)
    # Segments cost a few bytes a token, so every rank has them whole.
    tensors |= {
        name: split.gather(tensors[name], axes[name], group) for name in axes if name not in ("q", "k", "v")
    }
    if length is None:
        # With lengths the diagonal may shift to the right, and `causal` then does not hide the padding.
        shifted = "seqlens_q" in tensors or "seqlens_kv" in tensors
        with agreeing(group):
            require_hidden_padding(split, tensors.get("segment_ids_kv"), options["causal"] and not shifted)
    if strategy == "ulysses":
        # The CPU refuses a bad block list at once, but only on the rank that has its head.
        may_fail_alone = "block_indices" in tensors and tensors["q"].is_cpu
        inner = partial(_attend_or_all_raise, group) if may_fail_alone else attend
        return ulysses_attention(group, split, options, tensors, *returns, inner)
    ids = tensors.pop("segment_ids_q", None)
    if ids is not None and (ids != tensors.pop("segment_ids_kv")).any():
        raise ValueError("segment_ids_kv differs from segment_ids_q; strategy 'ring' needs them equal")
    return ring_attention(Ring.over(group), split, options, tensors, *returns, ids)


def _attend_or_all_raise(group: ProcessGroup | None, *call: Any) -> Sequence[Tensor]:
    with agreeing(group):
        return attend(*call)


def _check_strategy(strategy: str, options: Options, tensors: Tensors) -> None:
    """Refuses what the strategy cannot carry out."""
    choice("strategy", strategy, tuple(_REFUSED))
    choice("layout", options["layout"], ("bshd", "bhsd", "sbhd"))
    for name, value in (options | tensors).items():
        if name in _REFUSED[strategy] and value is not None:
            remedy = "pack documents with segment ids" if name in _PACKING else "'ulysses' does"
            raise ValueError(f"{name} is given, but strategy {strategy!r} does not take it; {remedy}")
    if needs_backward(tensors):  # an error in backward would leave other ranks waiting
        gradients_of(name for name, tensor in tensors.items() if tensor.requires_grad)
        if options["precision"] or tensors["k"].itemsize == 1:
            cause = "precision is '8bit'" if options["precision"] else "k is float8_e4m3fn"
            raise ValueError(f"{cause}, which is for forward only, but an input requires a gradient")


def _read_split(tensors: Tensors, axes: dict[str, int], ranks: int, length: int | None) -> Split:
    """The split that the shards' shapes imply. `axes` has the token axis of each input that is a shard."""
    tokens = tensors["q"].shape[axes["q"]]
    for name, axis in axes.items():
        shape, rank = list(tensors[name].shape), len(ARGUMENTS[name].axes)
        if len(shape) != rank:
            raise ValueError(f"{name} has shape {shape}; it must have {rank} axes")
        if shape[axis] != tokens:
            raise ValueError(
                f"{name} has {shape[axis]} tokens and q {tokens}; both must be this rank's shard"
            )
    return Split.of_shards("q", tokens, ranks, length)


def _check_whole_call(
    strategy: str, split: Split, options: Options, tensors: Tensors, axes: dict[str, int]
) -> None:
    """Refuses what one device would refuse, before any rank has begun to wait for another."""
    whole = dict(tensors)
    for name, axis in axes.items():
        shape = list(tensors[name].shape)
        shape[axis] = split.length
        whole[name] = tensors[name].new_empty(()).expand(shape)
    explanation = explain_call(options, whole, ("out",))
    if explanation.backend is None:
        raise Unsupported(str(explanation))
    if options["score_function"]:  # later ranks add nodes to offset its heads, and those must fit too
        explain_call(at_origin(options, 0, 1), whole, ("out",))
    heads = tensors["q"].shape[options["layout"].index("h")]
    if strategy == "ulysses" and heads % split.ranks:
        raise ValueError(
            f"q has {heads} heads; strategy 'ulysses' needs a multiple of the {split.ranks} ranks"
        )
