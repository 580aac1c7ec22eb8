"""Ring attention: each rank keeps its queries, while keys and values pass from rank to rank.

The transfer of the next keys and values overlaps the attention to the present ones.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed import ProcessGroup

from regard._arguments import GRADIENTS, Options
from regard._shapes import axes_of
from regard.distributed._blocks import Block, Blocks
from regard.distributed._scattered import ScatteredBlocks
from regard.distributed._split import Split
from regard.torch._autograd import backward_inputs, gradients_of, save
from regard.torch._launch import Tensors, launch, result_type
from regard.torch._operators import dispatch
from regard.torch._private import needs_dispatcher

Arrival = Callable[[], Sequence[Tensor]]
"""Waits for what the previous rank passed on."""

AnyBlocks = Blocks | ScatteredBlocks

_LOWEST = torch.finfo(torch.float32).min


class Ring(NamedTuple):
    """A rank's place in the ring, and its link to its neighbours."""

    rank: int
    ranks: int
    pass_on: Callable[[Sequence[Tensor]], Arrival]
    """Starts sending tensors to the next rank, and receiving as many from the previous one."""

    @classmethod
    def over(cls, group: ProcessGroup | None) -> "Ring":
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        through_host = "cuda:gloo" in dist.get_backend_config(group)  # gloo sends only the host's memory

        def pass_on(sent: Sequence[Tensor]) -> Arrival:
            if ranks == 1 or not sent:
                return lambda: sent
            device = sent[0].device
            if through_host:
                sent = [tensor.cpu() for tensor in sent]
            received = [torch.empty_like(tensor) for tensor in sent]
            sends = [dist.P2POp(dist.isend, t, group=group, group_peer=(rank + 1) % ranks) for t in sent]
            receipts = [
                dist.P2POp(dist.irecv, t, group=group, group_peer=(rank - 1) % ranks) for t in received
            ]
            transfers = dist.batch_isend_irecv(sends + receipts)

            def arrival() -> Sequence[Tensor]:
                while transfers:  # a finished transfer may hold on to its tensor
                    transfers.pop().wait()
                return [tensor.to(device) for tensor in received]

            return arrival

        return cls(rank, ranks, pass_on)

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensors]]:
        """Each rank's keys and values in turn, this one's first."""
        held: Sequence[Tensor] = (k.contiguous(), v.contiguous())
        for step in range(self.ranks):
            arrival = self.pass_on(held if step + 1 < self.ranks else ())
            yield (self.rank - step) % self.ranks, dict(zip("kv", held, strict=True))
            held = arrival()


def ring_attention(
    ring: Ring,
    split: Split,
    options: Options,
    tensors: Tensors,
    return_lse: bool = False,
    return_max_scores: bool = False,
    segment_ids: Tensor | None = None,
) -> Sequence[Tensor]:
    """`attend`, for this rank's queries.

    Segments are the whole sequence's: either `segment_ids` in runs, or ids and positions among the tensors.
    """
    if "sinks" in tensors:  # so that the blocks' gradients are not rounded before they are summed
        tensors = tensors | {"sinks": tensors["sinks"].float()}
    segments = {name: tensor for name, tensor in tensors.items() if name.startswith("segment_")}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in segments}
    blocks = ScatteredBlocks(split, options, segments) if segments else Blocks(split, options, segment_ids)
    out, lse, *others = _RingAttention.apply(*tensors.values(), (ring, blocks, tensors, return_max_scores))
    return (out, lse, *others) if return_lse else (out, *others)


def _compute(
    operation: str, blocks: AnyBlocks, block: Block, shards: Tensors, results: Sequence[str]
) -> Tensors:
    """Runs one block. Only diagonal blocks get the sinks, so that each query counts its sink once."""
    left_out = () if block.diagonal else ("sinks", "dsinks")
    parts = {name: blocks.part(block, name, shard) for name, shard in shards.items() if name not in left_out}
    names = tuple(name for name in results if name not in left_out)
    compute = dispatch if needs_dispatcher(parts.values()) else launch
    return (
        dict(zip(names, compute(operation, *blocks.call(block, parts), names), strict=True)) if names else {}
    )


def _merge(out: Tensor, stats: Tensor, part: Tensors, layout: str) -> None:
    """Adds a block to the float32 `out` and `stats` of its queries.

    `stats` holds each row's maximum and sum, which unlike lse stay exact beside huge scores.
    """
    (peak, total), (part_peak, part_total) = stats.unbind(-1), part["stats"].unbind(-1)
    part_peak = part_peak.masked_fill(part_total == 0, _LOWEST)
    new_peak = torch.maximum(peak, part_peak)
    weights = torch.stack([total * (peak - new_peak).exp(), part_total * (part_peak - new_peak).exp()])
    peak.copy_(new_peak)
    total.copy_(weights.sum(0))
    order = [axes_of("lse", layout).index(role) for role in axes_of("out", layout)[:-1]]
    kept, added = (share.permute(order).unsqueeze(-1) for share in weights / total.masked_fill(total == 0, 1))
    out.mul_(kept).addcmul_(part["out"], added)


def _forward(ring: Ring, blocks: AnyBlocks, inputs: Tensors, with_max: bool) -> list[Tensor]:
    q, layout = inputs["q"], blocks.options["layout"]
    out = q.new_zeros(*q.shape[:-1], inputs["v"].shape[-1], dtype=torch.float32)
    stats = out.new_zeros(*(q.shape[axes_of("q", layout).index(role)] for role in axes_of("lse", layout)), 2)
    stats[..., 0] = _LOWEST
    maxima = {"max_scores": stats.new_full(stats.shape[:-1], -torch.inf)} if with_max else {}
    for source, held in ring.circulate(inputs["k"], inputs["v"]):
        for block in blocks.between(ring.rank, source):
            part = _compute("forward", blocks, block, {**inputs, **held}, ("out", "stats", *maxima))
            _merge(blocks.part(block, "out", out), blocks.part(block, "stats", stats), part, layout)
            for name, rows in maxima.items():
                blocks.part(block, name, rows).clamp_(min=part[name])
    return [out.to(result_type(q)), stats.masked_fill(stats[..., 1:] == 0, 0), *maxima.values()]


def _backward(ring: Ring, blocks: AnyBlocks, inputs: Tensors, results: Sequence[str]) -> list[Tensor]:
    """With the merged `out` and `stats`, the blocks' gradients simply add up.

    The sums dk and dv travel one step behind their k and v, and the last step returns them to their owner.
    """
    learned = {name: inputs[GRADIENTS[name]] for name in results}
    sums = {name: tensor.new_zeros(tensor.shape, dtype=torch.float32) for name, tensor in learned.items()}
    travelling = [name for name in ("dk", "dv") if name in sums]
    arrival: Arrival | None = None
    for source, held in ring.circulate(inputs["k"], inputs["v"]):
        shards = {**inputs, **held}
        parts = {
            b: _compute("backward", blocks, b, shards, results) for b in blocks.between(ring.rank, source)
        }
        if arrival:
            sums.update(zip(travelling, arrival(), strict=True))
        for block in list(parts):
            for name, part in parts.pop(block).items():
                blocks.part(block, name, sums[name]).add_(part)
        arrival = ring.pass_on([sums[name] for name in travelling])
    if arrival:
        sums.update(zip(travelling, arrival(), strict=True))
    return [sums[name].to(tensor.dtype) for name, tensor in learned.items()]


class _RingAttention(Function):
    """`apply` takes each input tensor, so that autograd sees it, and then one tuple with the whole call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.ring, ctx.blocks, inputs, with_max = arguments[-1]
        out, stats, *maxima = _forward(ctx.ring, ctx.blocks, inputs, with_max)
        save(ctx, inputs, out, stats)
        ctx.mark_non_differentiable(*maxima)
        return out, stats[..., 0] + stats[..., 1].log(), *maxima

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError('the ring has no second derivative; use strategy="ulysses"')
        results = gradients_of(compress(ctx.names, ctx.needs_input_grad))
        gradients = iter(_backward(ctx.ring, ctx.blocks, backward_inputs(ctx, dout, dlse), results))
        return tuple(next(gradients) if needed else None for needed in ctx.needs_input_grad)
