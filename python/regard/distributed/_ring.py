"""The ring: queries stay, and keys and values travel round while the previous ones are being used."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed import ProcessGroup

from regard._options import Options
from regard._tensors import lse_axes
from regard.distributed._blocks import Block, Blocks
from regard.distributed._split import Split
from regard.torch._autograd import backward_inputs, save
from regard.torch._launch import Tensors, launch

Arrival = Callable[[], Sequence[Tensor]]
"""Waits for what the previous rank passed on."""

_LOWEST = torch.finfo(torch.float32).min


class Ring(NamedTuple):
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
    ring: Ring, split: Split, options: Options, tensors: Tensors, segment_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Differentiable `out` and `lse` of this rank's queries. `segment_ids` is the whole sequence's."""
    shared = {name: tensors[name] for name in ("alibi_slopes", "rng_state") if name in tensors}
    sinks = tensors["sinks"].float() if "sinks" in tensors else None
    blocks = Blocks(split, options, shared, segment_ids)
    outputs: tuple[Tensor, Tensor] = _RingAttention.apply(ring, blocks, *map(tensors.get, "qkv"), sinks)
    return outputs


def _part(blocks: Blocks, block: Block, name: str, tensor: Tensor) -> Tensor:
    """What a block reads or writes of a shard."""
    layout = blocks.options.layout
    if name in ("sinks", "dsinks"):
        return tensor
    axis = (lse_axes(layout) if name in ("stats", "dlse") else layout).index("s")
    tokens = block.keys if name in ("k", "v", "dk", "dv") else block.queries
    return tensor.narrow(axis, *blocks.split.in_shard(tokens))


def _compute(blocks: Blocks, block: Block, shards: Tensors, results: Sequence[str]) -> dict[str, Tensor]:
    """Each query meets its sink once: on the diagonal."""
    left_out = () if block.diagonal else ("sinks", "dsinks")
    options, inputs = blocks.call(block)
    parts = {
        name: _part(blocks, block, name, shard) for name, shard in shards.items() if name not in left_out
    }
    names = tuple(name for name in results if name not in left_out)
    return dict(zip(names, launch(options, parts | inputs, names), strict=True)) if names else {}


def _merge(out: Tensor, stats: Tensor, part: Tensors, layout: str) -> None:
    """Adds a block to the float32 `out` and `stats` of its queries.

    Statistics are a softmax's largest score and its sum, which unlike lse stay exact beside huge scores.
    """
    (peak, total), (part_peak, part_total) = stats.unbind(-1), part["stats"].unbind(-1)
    part_peak = part_peak.masked_fill(part_total == 0, _LOWEST)
    new_peak = torch.maximum(peak, part_peak)
    weights = torch.stack([total * (peak - new_peak).exp(), part_total * (part_peak - new_peak).exp()])
    peak.copy_(new_peak)
    total.copy_(weights.sum(0))
    order = [lse_axes(layout).index(axis) for axis in layout[:-1]]
    kept, added = (share.permute(order).unsqueeze(-1) for share in weights / total.masked_fill(total == 0, 1))
    out.mul_(kept).addcmul_(part["out"], added)


def _forward(ring: Ring, blocks: Blocks, inputs: Tensors) -> tuple[Tensor, Tensor]:
    q, layout = inputs["q"], blocks.options.layout
    out = q.new_zeros(*q.shape[:-1], inputs["v"].shape[-1], dtype=torch.float32)
    stats = out.new_zeros(*(q.shape[layout.index(axis)] for axis in lse_axes(layout)), 2)
    stats[..., 0] = _LOWEST
    for source, held in ring.circulate(inputs["k"], inputs["v"]):
        for block in blocks.between(ring.rank, source):
            part = _compute(blocks, block, {**inputs, **held}, ("out", "stats"))
            _merge(_part(blocks, block, "out", out), _part(blocks, block, "stats", stats), part, layout)
    return out.to(q.dtype), stats.masked_fill(stats[..., 1:] == 0, 0)


def _backward(ring: Ring, blocks: Blocks, inputs: Tensors, learned: Sequence[str]) -> dict[str, Tensor]:
    """With the merged `out` and `stats`, the blocks' gradients simply add up.

    The sums for keys and values follow those round the ring, one step behind, and so come home at the end.
    """
    sums = {f"d{name}": inputs[name].new_zeros(inputs[name].shape, dtype=torch.float32) for name in learned}
    travelling = [name for name in ("dk", "dv") if name in sums]
    arrival: Arrival | None = None
    for source, held in ring.circulate(inputs["k"], inputs["v"]):
        shards = {**inputs, **held}
        parts = {b: _compute(blocks, b, shards, tuple(sums)) for b in blocks.between(ring.rank, source)}
        if arrival:
            sums.update(zip(travelling, arrival(), strict=True))
        for block in list(parts):
            for name, part in parts.pop(block).items():
                _part(blocks, block, name, sums[name]).add_(part)
        arrival = ring.pass_on([sums[name] for name in travelling])
    if arrival:
        sums.update(zip(travelling, arrival(), strict=True))
    return {name: sums[f"d{name}"].to(inputs[name].dtype) for name in learned}


class _RingAttention(Function):
    _INPUTS = ("q", "k", "v", "sinks")

    @staticmethod
    def forward(ctx: Any, ring: Ring, blocks: Blocks, *values: Tensor | None) -> tuple[Tensor, Tensor]:
        inputs = {name: t for name, t in zip(_RingAttention._INPUTS, values, strict=True) if t is not None}
        out, stats = _forward(ring, blocks, inputs)
        ctx.ring, ctx.blocks = ring, blocks
        save(ctx, inputs, out, stats)
        return out, stats[..., 0] + stats[..., 1].log()

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("attention has no second derivative")
        inputs = backward_inputs(ctx, dout, dlse)
        needed = dict(zip(_RingAttention._INPUTS, ctx.needs_input_grad[2:], strict=True))
        gradients = _backward(ctx.ring, ctx.blocks, inputs, [name for name in needed if needed[name]])
        return None, None, *map(gradients.get, needed)
