"""Writes the text of a `score_function`, and expresses PyTorch's operations in its smaller set."""

import math
from collections.abc import Callable, Sequence
from typing import Any

MOST_NODES = 128  # the core's `most_score_nodes`


class Text:
    """The lines written so far. A repeated line is written once."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}

    def write(self, line: str, is_real: bool) -> "Value":
        return Value(self, self.lines.setdefault(line, len(self.lines)), is_real)

    def value(self, operand: "Value | float", is_real: bool = False) -> "Value":
        """The operand as a line: a Python number becomes a constant. `is_real` converts an integer."""
        if isinstance(operand, Value):
            return operand if operand.is_real or not is_real else self.write(f"to_real {operand.line}", True)
        is_real = is_real or isinstance(operand, float)
        return self.write(f"real {float(operand)!r}" if is_real else f"integer {operand}", is_real)

    def alike(self, operands: Sequence["Value | float"], is_real: bool = False) -> tuple[str, bool]:
        """Converts the operands to one type. Returns their line numbers, and whether the type is real."""
        is_real = is_real or any(
            o.is_real if isinstance(o, Value) else isinstance(o, float) for o in operands
        )
        return " ".join(str(self.value(operand, is_real).line) for operand in operands), is_real

    def reaching(self, result: "Value") -> list[str]:
        """The lines that `result` depends on, renumbered from 0."""
        lines = [line.split() for line in self.lines]
        operands = [[] if op in ("real", "integer") else list(map(int, rest)) for op, *rest in lines]
        used = {result.line}
        for line in range(result.line, -1, -1):
            used.update(operands[line] if line in used else ())
        numbers = {line: str(n) for n, line in enumerate(sorted(used))}
        return [
            " ".join([lines[n][0], *([numbers[o] for o in operands[n]] or lines[n][1:])]) for n in numbers
        ]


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
exp, log, sqrt, sin, cos, tanh, erf, power = (
    _operation(op, of_reals=True) for op in ("exp", "log", "sqrt", "sin", "cos", "tanh", "erf", "power")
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
    __and__ = _operation("bit_and")
    __or__ = _operation("bit_or")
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
    """Rounds to the nearest integer, and ties to even."""
    below = floor(x)
    return below + select(equal(x - below, 0.5), below % 2, less(0.5, x - below)) if x.is_real else x


def _pow(x: Value, y: Value) -> Value:
    """A power of integers is found by squaring, since float32 would round it. Six bits of y fill an int64."""
    if x.is_real or y.is_real:
        return power(x, y)
    result, square = select(y & 1, x, 1), x
    for bit in (2, 4, 8, 16, 32):
        square = square * square
        result = select(y & bit, result * square, result)
    return select(equal(y & 63, y) | equal(absolute(x), 1), result, 0)


def _log1p(x: Value) -> Value:
    """Adds back the digits of x that 1 + x rounds away."""
    rounded = x + 1.0
    return log(rounded) + select(less(x, 1.0), x - (rounded - 1), 0)


def _expm1(x: Value) -> Value:
    grown = exp(x)
    return select(less(absolute(x), 1.0), tanh(x * 0.5) * (grown + 1), grown - 1)


def _sigmoid(x: Value) -> Value:
    """The exponential is at most 1, so that neither it nor a derivative overflows."""
    is_negative = less(x, 0.0)
    small = exp(select(is_negative, x, -x))
    return select(is_negative, small, 1) / (small + 1)


def _sinh(x: Value) -> Value:
    grown = exp(absolute(x))
    return tanh(x) * (grown + 1 / grown) * 0.5


def _cosh(x: Value) -> Value:
    """The sum of two exponentials would have their difference as its derivative."""
    half = _sinh(x * 0.5)
    return half * half * 2 + 1


def _asinh(x: Value) -> Value:
    """Takes the magnitude as x times its sign, because `absolute` would give a derivative of 0 at 0."""
    sign = select(less(x, 0), -1.0, 1.0)
    size = sign * x
    capped = minimum(size, 1e9)  # its square is finite, and from there on the quotient is 1
    return sign * _log1p(size * (1 + capped / (1 + sqrt(capped * capped + 1))))


# A least-squares fit of erfc(x) * exp(x * x) on [1, 11], to a relative 2e-6. These are the coefficients of
# the powers of 1 / (x + 3), from the sixth to the first.
_ERFC_TAIL = (200.609412, -12.8491861, 19.9220672, 4.14257518, 1.72331719, 0.563599623)


def _erfc(x: Value) -> Value:
    t = 1 / (x + 3.0)
    tail = t * _ERFC_TAIL[0]
    for coefficient in _ERFC_TAIL[1:]:
        tail = t * (tail + coefficient)
    return select(less(x, 1.0), 1 - erf(x), tail * exp(-x * x))


def _fmod(x: Value, y: Value) -> Value:
    size = absolute(y)
    return select(less(x, 0), -(-x % size), x % size)


# Each has the meaning of PyTorch's operation of that name, except that every integer is an int64. The
# formulas avoid cancellation, so that small results and derivatives keep their relative accuracy.
FORMULAS: dict[str, Callable[..., Value]] = {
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
    "expm1": _expm1,
    "log": log,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": _log1p,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sigmoid": _sigmoid,
    "softplus": lambda x: select(less(20, x), x, _log1p(exp(minimum(x, 21)))),
    "erf": erf,
    "erfc": _erfc,
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "tanh": tanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": lambda x: _log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)),
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
}
