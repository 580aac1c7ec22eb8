"""The C ABI, as python/native wraps it.

An operation is "forward" or "backward". Options and tensors go by the names in the table of arguments. A
tensor is a `Spec`, a DLPack capsule, or an object with DLPack's exchange table. `results` names more tensors,
which are laid out as `result_spec` says.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

_Named: TypeAlias = dict[str, Any]

class Unsupported(RuntimeError): ...

version: str
table: tuple[tuple[str, str, str, bool, str, str, str, str | None], ...]

def run(
    operation: str,
    options: _Named,
    tensors: _Named,
    results: tuple[str, ...],
    allocate: Callable[[Any, str, tuple[int, ...], tuple[int, ...]], Any],
    threads: int,
    stream: int = ...,
    /,
) -> tuple[Any, ...]:
    """`allocate(q, dtype, shape, strides)` makes results and workspace. By default q names the stream."""

def plan(
    operation: str, options: _Named, tensors: _Named, results: tuple[str, ...], /
) -> tuple[str, str, str, int]:
    """The back end, the kernel, the copied inputs with commas between, and the workspace's bytes."""

def judge(
    operation: str, options: _Named, tensors: _Named, results: tuple[str, ...], /
) -> tuple[tuple[str, str, str, str], ...]:
    """Each back end's `Verdict`. It raises only for bad input."""

def describe_backends() -> tuple[tuple[str, str, str | None, str, bool], ...]: ...
def check_options(options: _Named, /) -> None: ...
def raise_pending_error() -> None:
    """Raises the error of a bad index value that a GPU has met, as the next call there would."""
