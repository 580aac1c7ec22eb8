"""The C ABI, as python/native wraps it.

A call is an operation, such as "forward"; options and tensors, by the table's names; and the names of
results, which are laid out as `result_spec` says. A tensor is a `Spec`, a DLPack capsule, or an object with
DLPack's exchange table.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

_Call: TypeAlias = tuple[str, dict[str, Any], dict[str, Any], tuple[str, ...]]
_Types: TypeAlias = tuple[Any, ...]
_Allocate: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], Any], Any]

class Unsupported(RuntimeError): ...

version: str
table: tuple[tuple[str, str, str, bool, str, str, str, str | None], ...]

def run(*call: *tuple[*_Call, _Allocate, _Types, int, int | None, dict[Any, Any] | None]) -> tuple[Any, ...]:
    """Runs a call and returns its results. Five more arguments follow the call's four:

    - `allocate(shape, strides, dtype)`, which makes the results and the workspace;
    - the value to pass it as `dtype` for each of `RESULT_TYPES`;
    - the number of CPU threads;
    - a stream's handle, or None for the current stream of q's library;
    - None, or a dict in which each plan's workspace is kept, so that later calls reuse its work list.
    """

def plan(*call: *_Call) -> tuple[str, str, str, int]:
    """The back end, the kernel, the copied inputs with commas between, and the workspace's bytes."""

def judge(*call: *_Call) -> tuple[tuple[str, str, str, str], ...]:
    """Each back end's `Verdict`. It raises only for bad input."""

def append(tensors: dict[str, Any], layout: str, interleaved: bool, q_at_first_position: bool, /) -> None:
    """`regard_append` on k's stream, with its tensors by name."""

def describe_backends() -> tuple[tuple[str, str, str | None, str, bool], ...]: ...
def quick_environment_flag(name: str, /) -> bool:
    """`environment_flag`, ten times as fast, but Dynamo cannot trace it."""

def check_options(options: dict[str, Any], /) -> None: ...
def raise_pending_error() -> None:
    """Raises the error of a bad index value that a GPU has met, as the next call there would."""
