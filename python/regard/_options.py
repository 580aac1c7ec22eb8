"""The arguments of a call that are not tensors."""

import os
from numbers import Integral, Real
from typing import Any, NamedTuple

from regard import _abi


class Options(NamedTuple):
    """Named as in `regard_problem`. They are checked when they are stored in one."""

    layout: str = "bshd"
    scale: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    align: str | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    deterministic: bool = False
    backend: str | None = None

    # For a block of a larger problem: query i's diagonal is key i + shift, whatever `align` says, and
    # dropout's (b, h, i, j) count from the origin.
    shift: int | None = None
    dropout_origin: tuple[int, int, int, int] = (0, 0, 0, 0)

    def store(self, problem: _abi.Problem) -> None:
        """Fills in all but `backend`, whose string someone must keep alive."""
        problem.layout = choice("layout", self.layout, _abi.LAYOUTS)
        problem.align = choice("align", self.align, _abi.ALIGNS)
        problem.causal = _flag("causal", self.causal)
        problem.deterministic = _flag("deterministic", self.deterministic)
        problem.dropout_p = _real("dropout_p", self.dropout_p)
        problem.dropout_origin[:] = self.dropout_origin
        for name, convert in _OPTIONAL.items():
            if (value := getattr(self, name)) is not None:
                setattr(problem, name, convert(name, value))
        problem.has_scale = self.scale is not None
        problem.has_softcap = self.softcap is not None
        problem.has_window_left = self.window_left is not None
        problem.has_window_right = self.window_right is not None
        if self.shift is not None:
            problem.align = _abi.ALIGN_SHIFT


def window_sides(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be (left, right), with None for an open side")
    return window[0], window[1]


# What `os.environ` keeps its variables in. Its own `get` raises and catches two errors for one that is
# unset, which shows in a small call's host time.
_ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]


def environment_flag(name: bytes) -> bool:
    return _ENVIRONMENT.get(name, b"") not in (b"", b"0")


def choice(name: str, value: object, allowed: tuple[object, ...]) -> int:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")
    return allowed.index(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, Integral) and type(value).__name__ != "bool":  # NumPy's is no Integral
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def _real(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    return float(value)


def _integer(name: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; it must be a Python integer")
    return max(-(2**63), min(int(value), 2**63 - 1))  # ctypes would wrap around


_OPTIONAL = {
    "scale": _real,
    "softcap": _real,
    "window_left": _integer,
    "window_right": _integer,
    "max_seqlen_q": _integer,
    "max_seqlen_kv": _integer,
    "shift": _integer,
}
