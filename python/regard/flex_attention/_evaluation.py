"""Evaluates nodes with PyTorch's operations, on indices that broadcast over four axes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard.flex_attention._graph import Node, in_order, widened
from regard.flex_attention._pointwise import POINTWISE
from regard.flex_attention._private import needs_gradient
from regard.flex_attention._symbols import INDICES

Places = Mapping[str, Tensor | range]
"""The values of each index. A range lies along the index's own axis."""


class Sizes(NamedTuple):
    """How many values each of the four indices takes."""

    batch: int
    head: int
    query: int
    key: int

    def every_pair(self) -> dict[str, range]:
        """Places that cover every batch entry, head, query and key."""
        return dict(zip(INDICES, map(range, self), strict=True))

    def every_distance(self) -> dict[str, range]:
        """Places with query 0 and a key for each distance `key - query`, in the order of `relative_bias`."""
        return self.every_pair() | {"query": range(1), "key": range(1 - self.query, self.key)}


class View(NamedTuple):
    """A load that only slices, flips and permutes its tensor, which is cheaper than a gather."""

    slices: tuple[int | slice, ...]
    flipped: list[int]
    order: list[int]
    new_axes: tuple[slice | None, ...]

    def __call__(self, tensor: Tensor) -> Tensor:
        tensor = tensor[self.slices]
        tensor = tensor.flip(self.flipped) if self.flipped else tensor
        tensor = tensor if self.order == sorted(self.order) else tensor.permute(self.order)
        return tensor[self.new_axes]


def view_of(node: Node, places: Places) -> View | None:
    """The node as a `View`, if it is a load whose indices stay in range and each follow at most one axis."""
    ranges = [values for name in INDICES if isinstance(values := places.get(name), range)]
    if node.op != "load" or len(ranges) < len(INDICES):
        return None
    slices: list[int | slice] = []
    axes: list[int] = []
    flipped = []
    for within in node.operands:
        affine, size = within.operands[0].affine, within.value
        if affine is None:
            return None
        first = affine.constant + sum(
            factor * values[0] for factor, values in zip(affine, ranges, strict=False)
        )
        moving = [axis for axis, values in enumerate(ranges) if affine[axis] and len(values) > 1]
        step, length = (affine[moving[0]], len(ranges[moving[0]])) if moving else (1, 1)
        low, high = sorted((first, first + step * (length - 1)))
        if len(moving) > 1 or set(moving) & set(axes) or low < (0 if moving else -size) or high >= size:
            return None
        slices.append(slice(low, high + 1, abs(step)) if moving else first)
        flipped += [len(axes)] * (step < 0)
        axes += moving
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return View(tuple(slices), flipped, order, tuple(slice(None) if a in axes else None for a in range(4)))


def _gather(tensor: Tensor, *indices: Tensor | int) -> Tensor:
    dtype = widened(tensor.dtype)
    if needs_gradient(tensor):
        # Backward sums in this type. On a CPU, PyTorch sums float32 in no fixed order, but float64 in one.
        tensor = tensor.to(torch.float64 if tensor.is_cpu else dtype)
    values = tensor[indices].to(dtype)
    return values if values.dim() else values.view(1, 1, 1, 1)


def clamped(size: int, index: Any) -> Any:
    """Clamps an index to [-size, size). A negative one stays negative, and counts from the end."""
    return (
        index.long().clamp(-size, size - 1) if isinstance(index, Tensor) else max(-size, min(index, size - 1))
    )


def _cast(dtype: torch.dtype, device: torch.device, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    return torch.full(
        (1, 1, 1, 1), value if dtype.is_floating_point else int(value), dtype=dtype, device=device
    )


def _index(node: Node, values: Tensor | range, device: torch.device) -> Tensor:
    if isinstance(values, Tensor):
        return values.to(node.dtype)
    shape = [len(values) if name == node.op else 1 for name in INDICES]
    return torch.arange(values.start, values.stop, dtype=node.dtype, device=device).view(shape)


def function_of(node: Node, places: Places, device: torch.device) -> Callable[..., Any]:
    """The function that computes a node from its operands. A captured tensor's load takes it first."""
    if node.op == "load":
        return _gather if type(node.value) is int else partial(_gather, node.value)
    if node.op == "number":
        return lambda: node.value
    if node.op in INDICES:
        return partial(_index, node, places[node.op], device)
    if node.op == "within":
        return partial(clamped, node.value)
    return partial(_cast, node.dtype, device) if node.op == "cast" else POINTWISE[node.op]


def _widened_view(view: View, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    values = view(tensor)
    return values if values.dtype == dtype else values.to(dtype)


class Program:
    """Computes `roots` from the captured tensors, and frees each intermediate after its last use.

    A node that depends on no captured tensor is computed once, in the constructor, if `keeps` says that it is
    worth its memory.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        places: Places,
        device: torch.device,
        keeps: Callable[[Node], bool] = lambda node: True,
    ) -> None:
        views = {n: view for n in in_order(roots) if n.captures and (view := view_of(n, places))}

        def is_kept(node: Node) -> bool:
            return not node.captures and keeps(node)

        nodes = in_order(roots, lambda node: node in views or is_kept(node))
        kept = [node for node in nodes if is_kept(node)]
        self._kept: dict[Any, Any] = {}
        if kept:
            self._kept.update(zip(kept, evaluate(kept, places, device, ()), strict=True))
        self._roots = roots
        self._steps: list[tuple[Node, Callable[..., Any], tuple[Any, ...], set[Any]]] = []
        needed: set[Any] = set(roots)
        for node in reversed(nodes):
            if node not in self._kept:
                view = views.get(node)
                function = (
                    partial(_widened_view, view, node.dtype) if view else function_of(node, places, device)
                )
                slot = (node.value,) if node.op == "load" and type(node.value) is int else ()
                operands = slot if view else (*slot, *node.operands)
                self._steps.append((node, function, operands, set(operands) - needed))
                needed.update(operands)
        self._steps.reverse()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        values = self._kept.copy()
        values.update(enumerate(tensors))
        for node, function, operands, last_uses in self._steps:
            values[node] = function(*[values[operand] for operand in operands])
            for operand in last_uses:
                del values[operand]
        return [values[root] for root in self._roots]


def evaluate(
    roots: Sequence[Node], places: Places, device: torch.device, tensors: Sequence[Tensor]
) -> list[Any]:
    """Computes `roots` once, and keeps nothing."""
    return Program(roots, places, device, keeps=lambda node: False)(tensors)
