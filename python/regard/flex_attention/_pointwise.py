"""The operations of a traced function, by PyTorch's names, and what computes each on tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

# Those with an operator, by its name in Python. Unlike PyTorch's functions, they take a number on either side.
ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
UNARY = {"neg": "neg", "abs": "abs", "invert": "bitwise_not"}
OPERATORS = {**ARITHMETIC, **{name: name for name in COMPARISONS}, **UNARY}

# fmt: off
_FUNCTIONS = (
    "where", "clamp_min", "clamp_max", "minimum", "maximum", "fmod", "sign", "floor", "ceil", "trunc", "round",
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid", "erf", "erfc",
    "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh",
    "erfinv", "lgamma", "detach",
)
# fmt: on

POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{python_name}__") for python_name, name in OPERATORS.items()},
    **{name: getattr(torch, name) for name in _FUNCTIONS},
    "softplus": F.softplus,
}


def untraceable(operation: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(f"Regard cannot trace {operation} in a score_mod or mask_mod{advice}")
