"""`torch.vmap` for both operators: one launch where the mapped axis can join the batch, or else a loop."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from regard._options import Options
from regard._tensors import GRADIENTS
from regard.torch._launch import Tensors

Function = Callable[[Options, Tensors, tuple[str, ...]], Sequence[Tensor]]

_IN_LAYOUT = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
# Inputs that batch entries may share, and the rank at which they have a batch axis.
_BATCHED_RANKS = {"mask": 4, "bias": 4, "alibi_slopes": 2, "sinks": 2}


def map_over(
    function: Function,
    count: int,
    mapped: Mapping[str, int],
    options: Options,
    tensors: Tensors,
    results: tuple[str, ...],
) -> Sequence[Tensor]:
    """`mapped` names the mapped axis of each tensor that has one. In the results it is first."""
    stacks = {
        name: tensor.movedim(mapped[name], 0) if name in mapped else tensor.expand(count, *tensor.shape)
        for name, tensor in tensors.items()
    }
    shared = {name for name, stack in stacks.items() if name in _BATCHED_RANKS and _is_shared(name, stack)}
    learned = {GRADIENTS.get(name) for name in results}
    # Dropout's mask depends on the batch entry, and packed tokens and pages have no batch axis.
    bound_to_batch = options.dropout_p or options.layout == "thd" or "page_table" in tensors
    if bound_to_batch or shared & (mapped.keys() | learned):
        each = [function(options, {name: s[n] for name, s in stacks.items()}, results) for n in range(count)]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    def batch_axis(name: str) -> int:
        return options.layout.index("b") if name in _IN_LAYOUT else 0

    def join(name: str) -> Tensor:
        axis = batch_axis(name)
        return stacks[name].movedim(0, axis).flatten(axis, axis + 1)

    def split(name: str, result: Tensor) -> Tensor:
        axis = batch_axis(name)
        return torch.unflatten(result, axis, (count, stacks["q"].shape[1 + batch_axis("q")])).movedim(axis, 0)

    joined = {name: tensor if name in shared else join(name) for name, tensor in tensors.items()}
    return list(map(split, results, function(options, joined, results)))


def _is_shared(name: str, stack: Tensor) -> bool:
    return stack.dim() - 1 < _BATCHED_RANKS[name] or stack.shape[1] == 1
