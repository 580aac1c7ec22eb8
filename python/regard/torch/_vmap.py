"""`torch.vmap` for the operators: one launch where the mapped axis can join the batch, or else a loop."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from regard._arguments import Options
from regard._shapes import joined_axes
from regard.torch._launch import Tensors


def map_over(
    function: Callable[[Options, Tensors, tuple[str, ...]], Sequence[Tensor]],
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
    axes = joined_axes(options, {name: stack.shape[1:] for name, stack in stacks.items()}, mapped, results)
    if axes is None and count == 0:
        # An entry on meta gives the results' shapes. They come from the inputs, so that those get gradients.
        entry = {name: torch.empty(s.shape[1:], dtype=s.dtype, device="meta") for name, s in stacks.items()}
        zero = torch.stack([stack.float().sum() for stack in stacks.values()]).sum()
        return [zero.to(like.dtype).repeat(0, *like.shape) for like in function(options, entry, results)]
    if axes is None:
        each = [function(options, {name: s[n] for name, s in stacks.items()}, results) for n in range(count)]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    joined = {
        name: stacks[name].movedim(0, a).flatten(a, a + 1) for name, a in axes.items() if name in stacks
    }
    sizes = count, stacks["q"].shape[1 + axes["q"]]
    return [
        torch.unflatten(result, axes[name], sizes).movedim(axes[name], 0)
        for name, result in zip(results, function(options, tensors | joined, results), strict=True)
    ]
