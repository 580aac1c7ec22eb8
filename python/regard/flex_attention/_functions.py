"""Lowers a graph to a `score_function` and its tensors; see docs/score-functions.md.

The text holds only the function's form. Sizes, offsets and the user's numbers are loaded from the tensors, so
new values need no new kernel. A subexpression of one token, or of the distance between the two, is computed
by PyTorch into a table that the kernel loads from.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from regard.flex_attention._evaluation import Program, Sizes, clamped, view_of
from regard.flex_attention._graph import Node, apply, cast, in_order, number
from regard.flex_attention._pointwise import COMPARISONS
from regard.flex_attention._symbols import INDICES
from regard.flex_attention._text import (
    FORMULAS,
    Text,
    Value,
    detach,
    equal,
    less,
    less_equal,
    maximum,
    minimum,
    select,
)

# The kernel computes these itself. Any other operation is loaded from a table where it can be.
_CHEAP = ("number", "cast", "within", "add", "sub", "neg", "abs", *INDICES, *COMPARISONS)
# The base of each of these, and the greatest exponent whose power and its reciprocal are normal in float32.
_BASES = {"exp2": (2, 126), "log2": (2, 126), "log10": (10, 37)}


class _Memory:
    """The layout of `score_floats` or `score_integers`: single numbers, then tables and captured tensors."""

    def __init__(self, text: Text, dtype: torch.dtype) -> None:
        self.text, self.dtype = text, dtype
        self.numbers: dict[Hashable, Any] = {}
        self.parts: dict[Node | int, int] = {}
        """The number of elements of each table (by its node) and of each captured tensor (by its slot)."""

    def load(self, place: Value | int) -> Value:
        is_real = self.dtype.is_floating_point
        return self.text.write(
            f"load_{'float' if is_real else 'integer'} {self.text.value(place).line}", is_real
        )

    def number(self, name: Hashable, value: Any) -> Value:
        """Stores a number under `name`, and loads it. A callable is called once the layout is final."""
        self.numbers[name] = value
        return detach(self.load(list(self.numbers).index(name)))

    def one_of(self, name: Hashable, values: Sequence[float], place: Value) -> Value:
        """Stores several numbers under `name`, and loads the one at `place`."""
        self.numbers.update({(name, n): value for n, value in enumerate(values)})
        return detach(self.load(place + list(self.numbers).index((name, 0))))

    def start_of(self, part: Any) -> int:
        return len(self.numbers) + sum(list(self.parts.values())[: list(self.parts).index(part)])


class ScoreFunction:
    """The arguments `score_function`, `score_floats` and `score_integers` for a node."""

    def __init__(self, result: Node, sizes: Sizes, device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self._text = text = Text()
        self._floats, self._integers = _Memory(text, torch.float32), _Memory(text, torch.int64)
        costly: set[Node] = set()
        for node in in_order([result]):
            if (node.op not in _CHEAP and node.affine is None) or not costly.isdisjoint(node.operands):
                costly.add(node)
        tabulated = {node for node in costly if self._axes_of(node) is not None}
        self._values: dict[Node, Value] = {}
        for node in in_order([result], tabulated.__contains__):
            self._values[node] = self._table(node) if node in tabulated else self._compute(node)
        self.lines = text.reaching(self._values[result])

    def _axes_of(self, node: Node) -> tuple[str, ...] | None:
        """The axes of the node's table. None if that would be quadratic, unless it is a view of a tensor."""
        one_sided = node.depends_only_on("query") or node.depends_only_on("key")
        if one_sided or (node.captures and view_of(node, self._sizes.every_pair())):
            return tuple(index for index in INDICES if index in node.inputs)
        if node.drift == 0:
            return *(index for index in ("batch", "head") if index in node.inputs), "distance"
        return None

    def _length(self, axis: str) -> int:
        return (
            self._sizes.query + self._sizes.key - 1 if axis == "distance" else int(getattr(self._sizes, axis))
        )

    def _table(self, node: Node) -> Value:
        """Loads the node's value from its table."""
        axes = self._axes_of(node) or ()
        lengths = [self._length(axis) for axis in axes]
        places = []
        for axis in axes:
            if axis == "distance":
                last_query = self._integers.number("last query", self._sizes.query - 1)
                places.append(self._text.write("key", False) - self._text.write("query", False) + last_query)
            else:
                places.append(self._text.write(axis, False))
        value = self._element(node, node, places, list(zip(axes, lengths, strict=True)))
        return _wrapped(value, self._size_of(node)) if node.op == "within" else value

    def _size_of(self, within: Node) -> Value:
        return self._integers.number(within, within.value)

    def _element(self, node: Node, part: Any, places: list[Value], axes: list[tuple[Hashable, int]]) -> Value:
        """Loads the element at `places` of a row-major `part`, whose `axes` are (name, length) pairs."""
        memory = self._floats if node.dtype.is_floating_point else self._integers
        memory.parts[part] = math.prod(length for _, length in axes)
        place: Value | None = None
        for index, (name, length) in zip(places, axes, strict=True):
            place = index if place is None else place * self._integers.number(name, length) + index
        start = self._integers.number(("start", part), lambda: memory.start_of(part))
        value = memory.load(start if place is None else place + start)
        return value if node.learned else detach(value)

    def _compute(self, node: Node) -> Value:
        """Writes the lines that compute the node in the kernel."""
        op, text = node.op, self._text
        operands = [self._values[operand] for operand in node.operands]
        if op == "score" or op in INDICES:
            return text.write(op, op == "score")
        if op == "number":
            return (self._floats if node.dtype.is_floating_point else self._integers).number(node, node.value)
        if op == "within":
            index = node.operands[0]
            if index.op in INDICES and self._length(index.op) <= node.value:
                return operands[0]
            if index.op == "number":
                # `node` itself is the name under which the axis's size is stored.
                return self._integers.number(("index", node), clamped(node.value, index.value) % node.value)
            size = self._size_of(node)
            return _wrapped(maximum(minimum(operands[0], size - 1), -size), size)
        if op == "load":
            return self._element(node, node.value, operands, [(axis, axis.value) for axis in node.operands])
        value = operands[0] if op == "cast" else self._formula(node, operands)
        if node.dtype.is_floating_point:
            return text.value(value, is_real=True)
        if node.dtype != torch.bool:
            return _overflowed(value.to_integer(), node.dtype)
        return equal(value, 0) ^ 1 if op in ("cast", "add") else value

    def _formula(self, node: Node, operands: list[Value]) -> Value:
        op, a, last = node.op, operands[0], node.operands[-1]
        if op == "bitwise_not" and node.dtype == torch.bool:
            return a ^ 1
        if op == "pow" and last.op == "number" and last.value in (2, 3):
            return a * a if last.value == 2 else a * a * a
        if op == "div" and last.op == "number" and last.value and "score" in node.inputs:
            return a * self._floats.number(node, 1 / last.value)
        if op in ("bitwise_left_shift", "bitwise_right_shift"):
            factor = self._power_of_two(last)
            return a * factor if op == "bitwise_left_shift" else a // factor
        if op in _BASES and "score" not in node.inputs:
            return self._exact_at_powers(op, a)
        if op in ("clamp_min", "clamp_max") and last.op == "number" and a.is_real:
            bound = operands[1]  # a value that equals it gets no gradient, where `maximum` would give half
            return select(less_equal(a, bound) if op == "clamp_min" else less_equal(bound, a), bound, a)
        if op in ("add", "sub", *COMPARISONS) and all(
            o.dtype == torch.float64 and o.token for o in node.operands
        ):
            return self._in_two_halves(node, operands)
        if op not in FORMULAS:
            raise NotImplementedError(
                f"Regard cannot apply `{op}` to a score, but only to what one token or the distance decides"
            )
        return FORMULAS[op](*operands)

    def _in_two_halves(self, node: Node, highs: list[Value]) -> Value:
        """Adds, subtracts or compares the float64 values of two tokens, such as their times, to 48 bits."""
        formula, lows = FORMULAS[node.op], [self._table(_low_half(operand)) for operand in node.operands]
        if node.op in COMPARISONS:
            return select(equal(*highs), formula(*lows), formula(*highs))
        return formula(*highs) + formula(*lows)

    def _power_of_two(self, exponent: Node) -> Value:
        """Loads 2 ** exponent from a table, because the kernel's `power` is not exact."""
        place = maximum(minimum(self._values[exponent], 62), 0)
        return self._integers.one_of("powers", [2**n for n in range(63)], place)

    def _exact_at_powers(self, op: str, x: Value) -> Value:
        """An operation of `_BASES`, exact at a whole exponent, as `log2(i ^ j).floor()` needs.

        The nearest power is loaded from a table, and the formula is applied only to what is left.
        """
        (base, most), formula = _BASES[op], FORMULAS[op]
        rough = x if op == "exp2" else formula(x)
        place = maximum(minimum((rough + (most + 0.5)).to_integer(), 2 * most), 0)
        power = self._floats.one_of(base, [float(base) ** n for n in range(-most, most + 1)], place)
        exponent = place - most
        return power * formula(x - exponent) if op == "exp2" else exponent + formula(x / power)

    def arguments(self) -> Callable[[Sequence[Tensor]], dict[str, Tensor]]:
        """A function that builds `score_floats` and `score_integers` from the captured tensors."""
        memories = {"score_floats": self._floats, "score_integers": self._integers}
        fillers = {
            name: self._filler(memory) for name, memory in memories.items() if memory.numbers or memory.parts
        }
        return lambda captured: {name: fill(captured) for name, fill in fillers.items()}

    def _filler(self, memory: _Memory) -> Callable[[Sequence[Tensor]], Tensor]:
        numbers = [value() if callable(value) else value for value in memory.numbers.values()]
        first = torch.tensor(numbers, dtype=memory.dtype, device="cpu").to(self._device, non_blocking=True)
        makers = [self._maker(part, memory.dtype) for part in memory.parts]

        def fill(captured: Sequence[Tensor]) -> Tensor:
            parts = [first] * bool(numbers) + [make(captured).reshape(-1) for make in makers]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        if any(isinstance(part, int) or part.captures for part in memory.parts):
            return fill
        filled = fill(())
        return lambda captured: filled

    def _maker(self, part: Node | int, dtype: torch.dtype) -> Callable[[Sequence[Tensor]], Tensor]:
        if isinstance(part, int):
            return lambda captured: captured[part].to(dtype)
        axes = self._axes_of(part) or ()
        places = self._sizes.every_distance() if "distance" in axes else self._sizes.every_pair()
        program = Program([cast(part, dtype)], places, self._device)
        kept = {"key" if axis == "distance" else axis for axis in axes}
        shape = [len(places[index]) if index in kept else 1 for index in INDICES]
        return lambda captured: program(captured)[0].expand(shape)


def _low_half(node: Node) -> Node:
    """What rounding to float32 takes from a float64 node, or 0 if that rounds to an infinity."""
    rest = apply("detach", apply("sub", node, cast(node, torch.float32)))
    return apply("where", apply("lt", apply("abs", rest), number(math.inf)), rest, number(0.0))


def _overflowed(value: Value, dtype: torch.dtype) -> Value:
    """Brings an int64 into the range of a type of 8 or 16 bits, as overflow does."""
    if dtype.itemsize > 2:
        return value
    limits = torch.iinfo(dtype)
    ones = limits.max - limits.min
    return ((value - limits.min) & ones) + limits.min if limits.min else value & ones


def _wrapped(index: Value, size: Value) -> Value:
    return select(less(index, 0), index + size, index)
