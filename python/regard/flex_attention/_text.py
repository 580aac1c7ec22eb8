"""Writes a graph as the text of a `score_function`; see docs/score-functions.md.

The text holds only the function's form. Sizes, offsets and the user's numbers are loaded, so that new ones
need no compiling. What depends on one token, or on the distance, is loaded from a table that PyTorch makes.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from regard.flex_attention._evaluation import Program, Sizes, view_of
from regard.flex_attention._graph import Node, cast, in_order
from regard.flex_attention._pointwise import COMPARISONS
from regard.flex_attention._symbols import INDICES

MOST_NODES = 128  # most_score_nodes
_CHEAP = ("number", "cast", "within", "add", "sub", "neg", "abs", *INDICES, *COMPARISONS)


class Text:
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}

    def write(self, line: str, is_real: bool) -> "Value":
        return Value(self, self.lines.setdefault(line, len(self.lines)), is_real)

    def value(self, operand: "Value | float", is_real: bool = False) -> "Value":
        """A number is written as it is. An integer becomes real if asked."""
        if isinstance(operand, Value):
            return operand if operand.is_real or not is_real else self.write(f"to_real {operand.line}", True)
        is_real = is_real or isinstance(operand, float)
        return self.write(f"real {float(operand)!r}" if is_real else f"integer {operand}", is_real)

    def alike(self, operands: Sequence["Value | float"], is_real: bool = False) -> tuple[str, bool]:
        """The operands' lines once they have one type, and whether that is real."""
        is_real = is_real or any(
            o.is_real if isinstance(o, Value) else isinstance(o, float) for o in operands
        )
        return " ".join(str(self.value(operand, is_real).line) for operand in operands), is_real


def _operation(op: str, of_reals: bool = False, gives_truth: bool = False) -> Callable[..., "Value"]:
    def write(*operands: Any) -> "Value":
        text = next(operand.text for operand in operands if isinstance(operand, Value))
        lines, is_real = text.alike(operands, of_reals)
        result: Value = text.write(f"{op} {lines}", is_real and not gives_truth)
        return result

    return write


def _reflected(operation: Callable[..., "Value"]) -> Callable[..., "Value"]:
    return lambda a, b: operation(b, a)


minimum, maximum, absolute = map(_operation, ("minimum", "maximum", "absolute"))
less, less_equal, equal = (_operation(op, gives_truth=True) for op in ("less", "less_equal", "equal"))
exp, log, sqrt, sin, cos, erf, power = (
    _operation(op, of_reals=True) for op in ("exp", "log", "sqrt", "sin", "cos", "erf", "power")
)


class Value:
    """A line of the text."""

    def __init__(self, text: Text, line: int, is_real: bool) -> None:
        self.text, self.line, self.is_real = text, line, is_real

    __add__ = __radd__ = _operation("add")
    __mul__ = __rmul__ = _operation("multiply")
    __sub__ = _operation("subtract")
    __rsub__ = _reflected(__sub__)
    __truediv__ = _operation("divide", of_reals=True)
    __rtruediv__ = _reflected(__truediv__)
    __floordiv__ = _operation("floor_divide")
    __mod__ = _operation("remainder")
    __xor__ = _operation("bit_xor")

    def __neg__(self) -> "Value":
        return self * -1

    def to_integer(self) -> "Value":
        return self.text.write(f"to_integer {self.line}", False) if self.is_real else self


def select(condition: Value, a: Value | float, b: Value | float) -> Value:
    lines, is_real = condition.text.alike((a, b))
    return condition.text.write(f"select {condition.line} {lines}", is_real)


def floor(x: Value) -> Value:
    return _operation("floor")(x) if x.is_real else x


def detach(x: Value) -> Value:
    return _operation("detach")(x) if x.is_real else x


def _round(x: Value) -> Value:
    """To the nearest, and a tie to the even."""
    below = floor(x)
    return below + select(equal(x - below, 0.5), below % 2, less(0.5, x - below)) if x.is_real else x


def _pow(x: Value, y: Value) -> Value:
    return power(x, y) if x.is_real or y.is_real else _round(power(x, y)).to_integer()


def _fmod(x: Value, y: Value) -> Value:
    size = absolute(y)
    return select(less(x, 0), -(-x % size), x % size)


# With operands and a result as PyTorch has them, but that every integer is an int64.
_FORMULAS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "floor_divide": Value.__floordiv__,
    "remainder": Value.__mod__,
    "neg": Value.__neg__,
    "fmod": _fmod,
    "pow": _pow,
    "abs": absolute,
    "sign": lambda x: less(0, x) - less(x, 0),
    "minimum": minimum,
    "maximum": maximum,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "lt": less,
    "le": less_equal,
    "gt": _reflected(less),
    "ge": _reflected(less_equal),
    "eq": equal,
    "ne": lambda x, y: equal(x, y) ^ 1,
    "where": select,
    "bitwise_and": _operation("bit_and"),
    "bitwise_or": _operation("bit_or"),
    "bitwise_xor": Value.__xor__,
    "bitwise_not": lambda x: x ^ -1,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: select(less(x, 0), -floor(-x), floor(x)),
    "round": _round,
    "detach": detach,
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": lambda x: exp(x) - 1,
    "log": log,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": lambda x: log(x + 1),
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    # These two never take an infinite exponential, whose derivative would be NaN.
    "sigmoid": lambda x: 1 / (1 + exp(minimum(-x, 80))),
    "softplus": lambda x: select(less(20, x), x, log(1 + exp(minimum(x, 21)))),
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "tanh": _operation("tanh", of_reals=True),
    "sinh": lambda x: (exp(x) - exp(-x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "asinh": lambda x: select(less(x, 0), -1, 1) * log(absolute(x) + sqrt(x * x + 1)),
    "acosh": lambda x: log(x + sqrt(x * x - 1)),
    "atanh": lambda x: log((1 + x) / (1 - x)) * 0.5,
}


class _Memory:
    """`score_floats` or `score_integers`: some numbers, and then the parts that PyTorch computes."""

    def __init__(self, text: Text, dtype: torch.dtype) -> None:
        self.text, self.dtype = text, dtype
        self.numbers: dict[Hashable, Any] = {}
        self.parts: dict[Node | int, int] = {}
        """Tables, and the slots of captured tensors, each with its size."""

    def load(self, place: Value | int) -> Value:
        is_real = self.dtype.is_floating_point
        return self.text.write(
            f"load_{'float' if is_real else 'integer'} {self.text.value(place).line}", is_real
        )

    def number(self, name: Hashable, value: Any) -> Value:
        self.numbers[name] = value
        return detach(self.load(list(self.numbers).index(name)))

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
            if (node.op not in _CHEAP and node.line is None) or not costly.isdisjoint(node.operands):
                costly.add(node)
        tabulated = {node for node in costly if self._axes_of(node) is not None}
        self._values: dict[Node, Value] = {}
        for node in in_order([result], tabulated.__contains__):
            self._values[node] = self._table(node) if node in tabulated else self._compute(node)
        self.lines = _reaching(list(text.lines), self._values[result].line)

    def _axes_of(self, node: Node) -> tuple[str, ...] | None:
        """Those of its table, if it is small or is a view."""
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
        memory = self._floats if node.dtype.is_floating_point else self._integers
        memory.parts[part] = math.prod(length for _, length in axes)
        place: Value | None = None
        for index, (name, length) in zip(places, axes, strict=True):
            place = index if place is None else place * self._integers.number(name, length) + index
        start = self._integers.number(("start", part), lambda: memory.start_of(part))
        value = memory.load(start if place is None else place + start)
        return value if node.learned else detach(value)

    def _compute(self, node: Node) -> Value:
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
                return self._integers.number(
                    index, max(-node.value, min(index.value, node.value - 1)) % node.value
                )
            size = self._size_of(node)
            return _wrapped(maximum(minimum(operands[0], size - 1), -size), size)
        if op == "load":
            return self._element(node, node.value, operands, [(axis, axis.value) for axis in node.operands])
        value = operands[0] if op == "cast" else self._formula(node, operands)
        if node.dtype != torch.bool:
            return text.value(value, is_real=True) if node.dtype.is_floating_point else value.to_integer()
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
        if op not in _FORMULAS:
            raise NotImplementedError(
                f"Regard cannot apply `{op}` to a score, but only to what one token or the distance decides"
            )
        return _FORMULAS[op](*operands)

    def _power_of_two(self, exponent: Node) -> Value:
        """Exactly, which `power` is not."""
        numbers = self._integers.numbers
        numbers.update({(2, n): 2**n for n in range(63)})
        return self._integers.load(
            maximum(minimum(self._values[exponent], 62), 0) + list(numbers).index((2, 0))
        )

    def arguments(self) -> Callable[[Sequence[Tensor]], dict[str, Tensor]]:
        """What makes the two tensors from the captured ones."""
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


def _wrapped(index: Value, size: Value) -> Value:
    return select(less(index, 0), index + size, index)


def _reaching(lines: list[str], result: int) -> list[str]:
    """The lines that the result is made from, numbered anew."""
    words = [line.split() for line in lines]
    operands = [[] if op in ("real", "integer") else list(map(int, rest)) for op, *rest in words]
    used = {result}
    for line in range(result, -1, -1):
        used.update(operands[line] if line in used else ())
    numbers = {line: str(n) for n, line in enumerate(sorted(used))}
    return [
        " ".join([words[line][0], *(numbers[o] for o in operands[line])]) if operands[line] else lines[line]
        for line in numbers
    ]
