"""The operations of a traced function, by PyTorch's names, and what computes each on tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

# Python's name of each operator, and PyTorch's. These run as operators, which take a number on either side.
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
    "where", "clamp_min", "clamp_max", "minimum", "maximum", "fmod", "sign", "floor", "ceil", "trunc",
    "round", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid", "erf",
    "erfc", "erfinv", "lgamma", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2",
    "asinh", "acosh", "atanh", "detach",
)
# fmt: on

POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{python_name}__") for python_name, name in OPERATORS.items()},
    **{name: getattr(torch, name) for name in _FUNCTIONS},
    "softplus": F.softplus,
}

# fmt: off
ALIASES = {
    **{f"__{python_name}__": name for python_name, name in OPERATORS.items()},
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg",
    "absolute": "abs", "clip": "clamp", "less": "lt", "less_equal": "le", "greater": "gt",
    "greater_equal": "ge", "not_equal": "ne", "fix": "trunc", "sgn": "sign", "special_expit": "sigmoid",
    "special_exp2": "exp2", "special_erf": "erf", "special_erfc": "erfc", "special_expm1": "expm1",
    "special_log1p": "log1p", "arctan": "atan", "arctan2": "atan2",
}
# fmt: on
REFLECTED = {f"__r{own}__": name for own, name in ARITHMETIC.items()} | {"__rdiv__": "div"}
IN_PLACE = {f"__i{own}__": name for own, name in ARITHMETIC.items()} | {"__idiv__": "div"}


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu(x: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """The exponential must not overflow where it is unused. `clamp` would lose the gradient at 0."""
    return torch.where(x > 0, x, alpha * torch.where(x > 0, 0, x).expm1())


def _logaddexp(a: Any, b: Any) -> Any:
    gap = torch.where(a == b, 0, a - b)  # equal infinities have no difference
    return torch.maximum(a, b) + (-gap.abs()).exp().log1p()


# Operations that are traced as a combination of others.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "bool": lambda x: x.to(torch.bool),
    "int": lambda x: x.to(torch.int32),
    "long": lambda x: x.to(torch.int64),
    "double": lambda x: x.to(torch.float64),
    **dict.fromkeys(("float", "half", "bfloat16"), lambda x: x.to(torch.float32)),
    **dict.fromkeys(("clone", "contiguous", "positive"), lambda x: x.to(x.dtype)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "frac": lambda x: x - x.trunc(),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "logaddexp": _logaddexp,
    "dot": lambda a, b: (a * b).sum(),
    "clamp": _clamp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isin": lambda x, among: (x.unsqueeze(-1) == among.flatten()).any(-1),
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_or": lambda a, b: a.bool() | b.bool(),
    "logical_xor": lambda a, b: a.bool() ^ b.bool(),
    "logical_not": lambda x: ~x.bool(),
    "relu": lambda x, inplace=False: torch.where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: torch.where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0, inplace=False: x.clamp(min_val, max_val),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "mish": lambda x, inplace=False: x * F.softplus(x).tanh(),
    "log_sigmoid": lambda x: -F.softplus(-x),
    "gelu": _gelu,
}


def untraceable(operation: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(f"Regard cannot trace {operation} in a score_mod or mask_mod{advice}")
