"""What the library says about its back ends, as data that prints as a table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from regard._arguments import Options
from regard._native import describe_backends, judge, plan


@dataclass(frozen=True)
class Backend:
    """One back end, in this build and on this machine."""

    name: str
    state: str
    """"able", "not built" or "no device"."""
    device: str | None
    """The first device that it runs on, such as "cpu" or "cuda:0"."""
    detail: str
    """That device's name, or why there is none."""
    experimental: bool
    """Whether it has never run on such hardware, and so is chosen only on request."""


@dataclass(frozen=True)
class Verdict:
    """One back end's answer to one call."""

    backend: str
    state: str
    """"chosen", "able", "refused", "not built" or "no device"."""
    code: str
    """With "refused", a word for programs, such as "head_dim"."""
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would run. `backend` and `kernel` are None where nothing would run it."""

    backend: str | None
    kernel: str | None
    verdicts: tuple[Verdict, ...]
    copies: tuple[str, ...] = ()
    """The inputs that would be copied first, to reach a faster kernel."""

    def __repr__(self) -> str:
        lines = [f"{self.backend}: {self.kernel}" if self.backend else "no back end can run this call"]
        if self.copies:
            lines.append(f"after copying {', '.join(self.copies)} to dense, aligned memory")
        rows = [(v.backend, v.state, f"{v.code}: {v.reason}" if v.code else v.reason) for v in self.verdicts]
        return "\n".join([*lines, *_table([("back end", "verdict", "reason"), *rows])])


def _table(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def backends() -> list[Backend]:
    """Every back end: whether it was built, and whether this machine can run it."""
    return [Backend(*row) for row in describe_backends()]


def explain_call(options: Options, tensors: dict[str, Any], results: tuple[str, ...]) -> Explanation:
    """Explains a forward call. It raises for bad input, but not where every back end refuses."""
    verdicts = tuple(Verdict(*row) for row in judge("forward", options, tensors, results))
    if all(verdict.state != "chosen" for verdict in verdicts):
        return Explanation(None, None, verdicts)
    backend, kernel, copies, _ = plan("forward", options, tensors, results)
    return Explanation(backend, kernel, verdicts, tuple(copies.replace(",", " ").split()))
