"""The table of arguments, whose columns src/semantics/arguments.hpp explains, and a call's keywords."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, SupportsInt

from regard._native import check_options, table


class Argument(NamedTuple):
    """One row of the table. A gradient or a tangent has the types, form and axes of its primal."""

    name: str
    holder: str
    kind: str
    optional: bool
    types: str
    form: str
    axes: str
    primal: str | None


Options = dict[str, Any]
"""The arguments that are not tensors, by the table's names. Those left out have their defaults."""
Window = tuple[int | None, int | None]

_DEFAULT_OF_KIND = {"flag": False, "real": 0.0, "layout": "bshd", "origin": (0, 0, 0, 0)}

ARGUMENTS = {row[0]: Argument(*row) for row in table}
INPUTS = tuple(a.name for a in ARGUMENTS.values() if a.holder == "problem" and a.kind == "tensor")
OUTPUTS = ("out", "lse", "stats")
OUTPUT_TANGENTS = ("tout", "tlse")
# These map a derivative's name to its input's name, such as "dq" or "tq" to "q".
GRADIENTS, TANGENTS = (
    {a.name: a.primal for a in ARGUMENTS.values() if a.holder == holder and a.primal and a.primal in INPUTS}
    for holder in ("gradients", "tangents")
)
# The library computes gradients of some inputs, but takes no tangents of them. JAX derives every gradient by
# transposing a tangent, so those tangents still need names.
UNCOMPUTED_TANGENTS = {f"t{name}": name for name in GRADIENTS.values() if name not in TANGENTS.values()}
TANGENTS |= UNCOMPUTED_TANGENTS
ARGUMENTS |= {tangent: ARGUMENTS[name] for tangent, name in UNCOMPUTED_TANGENTS.items()}
DEFAULTS: Options = {
    a.name: None if a.optional else _DEFAULT_OF_KIND.get(a.kind)
    for a in ARGUMENTS.values()
    if a.kind != "tensor"
}
GRADIENT_OF, TANGENT_OF = (
    {name: derivative for derivative, name in names.items()} for names in (GRADIENTS, TANGENTS)
)
COTANGENTS = ("dout", "dlse")
FORWARD_OVER_FORWARD = "attention has no forward-mode derivative of its forward-mode one; make either reverse"
LAYOUTS = ("bshd", "bhsd", "sbhd", "thd")
RESULT_TYPES = ("float32", "float16", "bfloat16", "int32")  # in the C ABI's order
PRECISIONS = (None, "8bit")
WIDEST_K, WIDEST_V = 576, 512  # the library's limits on head dims

# Rows that are not keywords: q, k and v go by position, the window's sides come as one pair, and the rest
# place a shard within a larger problem, which only Regard's own bindings do.
_NOT_KEYWORDS = {"q", "k", "v", "window_left", "window_right", "shift", "dropout_origin", "partial_keys"}
KEYWORDS = frozenset({*INPUTS, *DEFAULTS, "window"} - _NOT_KEYWORDS)


def read_keywords(q: Any, k: Any, v: Any, keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """All options, with their types checked, and the inputs that are given."""
    for name in keywords:
        if name not in KEYWORDS:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    options = {name: keywords.get(name, default) for name, default in DEFAULTS.items()}
    options["window_left"], options["window_right"] = window_sides(keywords.get("window"))
    if keywords.get("deterministic") is None:
        options["deterministic"] = environment_flag("REGARD_DETERMINISTIC")
    check_options(options)
    given = {name: keywords[name] for name in INPUTS if keywords.get(name) is not None}
    return options, {"q": q, "k": k, "v": v, **given}


def forward_call(tensors: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """Keeps only the problem's inputs, `out`, `stats`, and the tensors named in `others`."""
    kept = {*INPUTS, "out", "stats", *others}
    return {name: tensor for name, tensor in tensors.items() if name in kept}


def read_by(operation: str, tensors: dict[str, Any]) -> dict[str, Any]:
    """The tensors to hand to the library.

    The tangent operation carries forward's results only so that it can be differentiated in turn. The library
    would take them for outputs and overwrite them, so they are left out.
    """
    return {n: t for n, t in tensors.items() if n not in OUTPUTS} if operation == "tangent" else tensors


def require_derivative(operation: str, options: Options, tensors: Collection[str]) -> None:
    """Raises if the call has an option for which `operation` does not exist."""
    if operation in ("tangent", "second") and ("relative_bias" in tensors or options.get("score_function")):
        name = "relative_bias" if "relative_bias" in tensors else "score_function"
        raise NotImplementedError(f"attention with {name} has no forward-mode or second derivative")


def results_for(return_lse: bool, return_max_scores: bool) -> tuple[str, ...]:
    results = ("out", "lse") if return_lse else ("out",)
    return (*results, "max_scores") if return_max_scores else results


def window_sides(window: Any) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be (left, right), with None for an open side")
    return window[0], window[1]


def environment_flag(name: str) -> bool:
    return os.environ.get(name, "") not in ("", "0")


def saturated(value: SupportsInt) -> int:
    """An integer option as the library reads it: clamped to int64, so that a huge window is an open one."""
    return max(-(2**63), min(int(value), 2**63 - 1))


def choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    """Raises unless the argument's value is one of `allowed`."""
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")
