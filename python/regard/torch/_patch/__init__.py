"""`patch`, which puts Regard behind PyTorch's own attention."""

from collections import Counter
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

from torch.nn.attention import register_flash_attention_impl

from regard import Unsupported
from regard._arguments import PRECISIONS, choice
from regard.torch._patch import _routing
from regard.torch._private import decorate_with

P = ParamSpec("P")
Result = TypeVar("Result")


class patch:  # noqa: N801
    """Runs PyTorch's `scaled_dot_product_attention` on Regard, in all threads, from now on.

    It lasts until `remove()`, or until the end of a `with` block. As a decorator it covers only the function.
    What Regard cannot take stays with PyTorch, or with `strict` raises `regard.Unsupported`.
    `precision` is passed on for calls in 16 bits. Of several patches, the newest gives it.

    Attributes:
        served: how many calls ran on Regard.
        passed_on: how many stayed with PyTorch, for each reason.
    """

    def __init__(self, *, strict: bool = False, precision: str | None = None) -> None:
        choice("precision", precision, PRECISIONS)
        self.strict, self.precision = strict, precision
        self.served = 0
        self.passed_on: Counter[str] = Counter()
        _routing.start(self)

    def remove(self) -> None:
        """Ends this patch. Any others stay in effect."""
        _routing.stop(self)

    def __enter__(self) -> Self:
        _routing.start(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __call__(self, function: Callable[P, Result]) -> Callable[P, Result]:
        self.remove()
        patched: Callable[P, Result] = decorate_with(self._twin, function)  # type: ignore[no-untyped-call]
        return patched

    def __repr__(self) -> str:
        return f"patch(served={self.served}, passed_on={dict(self.passed_on)})"

    def _twin(self) -> "patch":
        """A patch for one of a decorated function's calls, which may overlap. It counts into this one."""
        twin = patch(strict=self.strict, precision=self.precision)
        twin._count = self._count  # type: ignore[method-assign]
        return twin

    def _count(self, reason: str | None) -> None:
        if reason is None:
            self.served += 1
        elif self.strict:
            raise Unsupported(f"patch(strict=True) cannot serve this call: {reason}")
        else:
            self.passed_on[reason] += 1


register_flash_attention_impl("regard", register_fn=patch)
