"""Interval arithmetic, which settles most blocks of a mask without looking inside them.

A node that depends on the query alone, or on the key alone, is computed exactly, which gives its least and
its greatest value in each block. The other nodes are bounded from those, by the same operations in the same
types, so that rounding cannot carry a value past its bounds.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard.flex_attention._evaluation import Places, Sizes, evaluate, function_of
from regard.flex_attention._graph import Node, in_order

Function = Callable[..., Any]

_WRAPPING = ("add", "sub", "mul", "neg", "cast")  # an integer result of these may overflow
# These take their least and greatest values where every operand is at one of its bounds.
_MONOTONIC = (*_WRAPPING, "minimum", "maximum", "clamp_min", "clamp_max", "floor", "ceil", "trunc", "sqrt")


class Interval(NamedTuple):
    """The bounds of a node's value in each block."""

    low: Any
    high: Any
    known: Any = True
    """True in the blocks where the bounds hold. A truth value's hold everywhere."""

    def ends(self) -> tuple[Any, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    def is_point(self) -> Any:
        return _both(self.known, self.low is self.high or self.low == self.high)


def bound(
    mask: Node, sizes: Sizes, queries: Tensor, keys: Tensor, tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Whether each block of a grid is surely whole, and whether it may show anything.

    `queries` and `keys` hold each block's tokens in a row.
    """
    device = queries.device

    def is_one_sided(node: Node) -> bool:
        return node.depends_only_on("query") or node.depends_only_on("key")

    nodes = in_order([mask], is_one_sided)
    leaves = [node for node in nodes if is_one_sided(node)]
    places: Places = {**sizes.every_pair(), "query": queries[None, None], "key": keys[None, None]}
    intervals = {}
    for node, values in zip(leaves, evaluate(leaves, places, device, tensors), strict=True):
        if node.depends_only_on():
            intervals[node] = _checked(node, Interval(values, values))
        else:
            ends = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
            intervals[node] = _checked(
                node, Interval(*(end.mT if "key" in node.inputs else end for end in ends))
            )
    for node in nodes:
        if node not in intervals:
            operands = [intervals[operand] for operand in node.operands]
            if node.op == "load" and type(node.value) is int:
                operands.insert(0, Interval(tensors[node.value], tensors[node.value]))
            intervals[node] = _checked(node, _through(node, function_of(node, places, device), operands))
    return intervals[mask].low, intervals[mask].high


def _both(a: Any, b: Any) -> Any:
    return b if a is True else a if b is True else a & b


def _checked(node: Node, interval: Interval) -> Interval:
    """Widens a truth value's unknown bounds to [False, True], and marks infinite real bounds as unknown."""
    low, high, known = interval
    if node.dtype == torch.bool:
        return interval if known is True else Interval(low & known, high | ~known)
    if node.dtype.is_floating_point and node.op != "number":  # an infinity may turn into NaN
        return Interval(low, high, _both(known, low.isfinite() & high.isfinite()))
    return interval


def _through(node: Node, function: Function, operands: list[Interval]) -> Interval:
    """The bounds of a node, from those of its operands."""
    op, known = node.op, reduce(_both, (operand.known for operand in operands))
    a, b = operands[0], operands[-1]
    last = node.operands[-1]
    by_positive_number = last.op == "number" and last.value > 0
    if op in ("lt", "le"):
        return Interval(function(a.high, b.low), function(a.low, b.high), known)
    if op in ("gt", "ge"):
        return Interval(function(a.low, b.high), function(a.high, b.low), known)
    if op in ("eq", "ne"):
        always, ever = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (a.high >= b.low)
        return Interval(always, ever, known) if op == "eq" else Interval(~ever, ~always, known)
    if op in ("bitwise_and", "bitwise_or") and node.dtype == torch.bool:
        return Interval(function(a.low, b.low), function(a.high, b.high))
    if op == "bitwise_not":
        return Interval(~a.high, ~a.low, known)
    if op == "where":
        return _span(
            [function(c, x, y) for c in a.ends() for x, y in zip(operands[1][:2], b[:2], strict=True)], known
        )
    if op == "abs" and node.dtype.is_signed:
        known = known if node.dtype.is_floating_point else _both(known, a.low > torch.iinfo(node.dtype).min)
        return Interval(torch.maximum(a.low, -a.high).clamp(min=0), torch.maximum(-a.low, a.high), known)
    if op == "remainder" and by_positive_number and not node.dtype.is_floating_point:
        wraps = a.low // b.low != a.high // b.low
        return Interval(
            (a.low % b.low).masked_fill(wraps, 0), (a.high % b.low).masked_fill(wraps, b.low - 1), known
        )
    if (op in _MONOTONIC and node.dtype != torch.bool) or (
        op in ("div", "floor_divide") and by_positive_number
    ):
        return _at_corners(function, operands, _both(known, _fits(node, function, operands)))
    return _at_points(function, operands, stand_in=0 if op == "load" else 1)


def _span(values: list[Tensor], known: Any) -> Interval:
    return Interval(reduce(torch.minimum, values), reduce(torch.maximum, values), known)


def _at_corners(function: Function, operands: list[Interval], known: Any) -> Interval:
    return _span([function(*corner) for corner in product(*(operand.ends() for operand in operands))], known)


def _fits(node: Node, function: Function, operands: list[Interval]) -> Any:
    """True in the blocks where the node's integer result cannot overflow."""
    if node.dtype.is_floating_point or node.op not in _WRAPPING:
        return True
    wide = [Interval(o.low.double(), o.high.double()) if torch.is_tensor(o.low) else o for o in operands]
    low, high, _ = wide[0] if node.op == "cast" else _at_corners(function, wide, True)
    limits = torch.iinfo(node.dtype)
    return (low >= max(limits.min, -(2**62))) & (high <= min(limits.max, 2**62))


def _at_points(function: Function, operands: list[Interval], stand_in: int) -> Interval:
    """Bounds any operation in the blocks where each operand has a single value.

    In the other blocks the result is unknown, and the operands are `stand_in`, which must raise no error.
    """
    points = [operand.is_point() for operand in operands]
    values = [
        o.low if p is True else torch.where(p, o.low, o.low.new_full((), stand_in))
        for o, p in zip(operands, points, strict=True)
    ]
    value = function(*values)
    return Interval(value, value, reduce(_both, points))
