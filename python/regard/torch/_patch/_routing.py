"""The kernels that replace PyTorch's in its dispatcher while any patch is in effect.

No Python name is replaced. So names imported earlier reach Regard too, and whatever wraps PyTorch's function
or knows it by its identity works as before.
"""

from collections.abc import Callable
from threading import Lock
from typing import Any, Protocol

from torch import Tensor

from regard.torch import _private
from regard.torch._patch import _checkpoints, _layers
from regard.torch._patch._checkpoints import Span
from regard.torch._patch._reasons import why_not, why_not_unfused
from regard.torch._patch._serving import Call, serve


class Patch(Protocol):
    precision: str | None

    def _count(self, reason: str | None) -> None:
        """Counts one call. `reason` is why it stays with PyTorch, or None if Regard serves it."""


_lock = Lock()
# The newest patch is first. The dict is replaced and never changed in place, so that calls need no lock.
_patches: dict[Patch, Span] = {}


def start(patch: Patch) -> None:
    with _lock:
        _overrides.install()
        if patch not in _patches:
            _replace({patch: Span(patch.precision)} | _patches)


def stop(patch: Patch) -> None:
    with _lock:
        if patch not in _patches:
            return
        _patches[patch].end()
        _replace({other: span for other, span in _patches.items() if other is not patch})
        if not (_patches or _checkpoints.ended):
            _overrides.remove()


def _replace(patches: dict[Patch, Span]) -> None:
    global _patches
    # The compiler's disk cache keys a graph by its calls, which a patch does not change. So it needs a tag.
    _private.tag_compiler_caches(f"regard{next(iter(patches)).precision or ''}" if patches else None)
    _patches = patches


@_private.hidden_from_dynamo
def _attention(stock: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    patches = _patches
    if (span := _checkpoints.newest_over_call(patches.values())) is None:
        return stock(*arguments, **keywords)
    call = Call(*arguments, **keywords)
    if (reason := why_not(call)) is None:
        backend = _private.stock_backend(call.query.is_cpu, *arguments, **keywords)
        reason = why_not_unfused(call) if backend == _private.MATH else None
    for patch in patches:
        patch._count(reason)
    return stock(*arguments, **keywords) if reason else serve(call, backend, span.precision)


@_private.hidden_from_dynamo
def _layer(stock: Callable[..., Any], *arguments: Any) -> Any:
    patches, call = _patches, _layers.Call(*arguments)
    if not patches or call.need_weights:
        return stock(*arguments)
    if not call.query.is_nested:
        return _layers.attend(call), None
    for patch in patches:
        patch._count("a nested tensor")
    return stock(*arguments)


_overrides = _private.Overrides(
    scaled_dot_product_attention=(_attention, ["CompositeImplicitAutograd"]),
    _native_multi_head_attention=(_layer, _private.DENSE_AND_NESTED_KEYS),
)
