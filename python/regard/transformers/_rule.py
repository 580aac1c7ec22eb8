"""Reads the rule of one of transformers' mask functions, by calling it on symbols in place of indices.

The result depends on what the function computes and not on its name, and `torch.compile` can trace the
reading.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rule(NamedTuple):
    """Query i sees key j if i - left <= j <= i + right, and both are in one document and in one chunk."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [batch, tokens], and rising along each row
    chunk: int | None = None  # the size of chunks, which start at a document's first real token


def read_rule(mask_function: Callable[..., Any]) -> Rule | None:
    """The function's rule, or None if it computes anything that a `Rule` cannot express."""
    with _SymbolicTensors():
        result = mask_function(_Symbol(), _Symbol(), _Sum(q=1, kv=0), _Sum(q=0, kv=1))
    return result.rule if isinstance(result, _Condition) else None


class _SymbolicTensors(TorchFunctionMode):
    """Makes a symbol of whatever the function does with a tensor."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        index = arguments[1] if function.__name__ == "__getitem__" else None
        if isinstance(index, tuple) and isinstance(token := index[-1], _Sum):
            return _Sum(token.q, token.kv, table=arguments[0])
        return _Symbol()


class _Symbol:
    """A value of which nothing is known, nor of anything that is computed from it."""

    device = None

    def _unknown(self, *_: Any, **__: Any) -> Any:
        return _Symbol()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = _unknown
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = __neg__ = __abs__ = _unknown
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = new_zeros = _unknown

    def to(self, *_: Any) -> "_Symbol":
        return self

    def new_ones(self, *_: Any, **__: Any) -> "_Condition":
        return _Condition(Rule())


class _Condition(_Symbol):
    """A truth value that is known to follow `rule`."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def __and__(self, other: Any) -> Any:
        if not isinstance(other, _Condition):
            return _Symbol()
        pairs: list[tuple[Any, Any]] = list(zip(self.rule, other.rule, strict=True))
        if any(a is not None and b is not None for a, b in pairs):
            return _Symbol()
        return _Condition(Rule(*[b if a is None else a for a, b in pairs]))


class _Sum(_Symbol):
    """`q * i + kv * j + constant` for query i and key j, or the element of `table` at that index.

    transformers looks up two tables. It tests a packed row's document ids for equality. It compares positions
    by order, and within a document those rise by one as indices do, so they are treated as indices.
    """

    def __init__(self, q: int, kv: int, constant: int = 0, table: Tensor | None = None) -> None:
        self.q, self.kv, self.constant, self.table = q, kv, constant, table

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, int):
            return _Sum(self.q, self.kv, self.constant - other)
        if isinstance(other, _Sum):
            return _Sum(self.q - other.q, self.kv - other.kv, self.constant - other.constant)
        return _Chunk()

    def __ge__(self, other: Any) -> Any:
        slack = self - other
        if not isinstance(slack, _Sum) or slack.constant < 0:
            return _Symbol()
        if slack.q >= 0 and slack.kv >= 0:
            return _Condition(Rule())
        if (slack.q, slack.kv) == (1, -1):
            return _Condition(Rule(right=slack.constant))
        return _Condition(Rule(left=slack.constant)) if (slack.q, slack.kv) == (-1, 1) else _Symbol()

    def __gt__(self, other: Any) -> Any:
        return self - 1 >= other

    def __le__(self, other: Any) -> Any:
        return other >= self if isinstance(other, _Sum) else _Symbol()

    def __abs__(self) -> Any:
        return _Distance() if (self.q * self.kv, self.constant) == (-1, 0) else _Symbol()

    def __eq__(self, other: Any) -> Any:
        same_table = isinstance(other, _Sum) and self.table is not None and self.table is other.table
        return _Condition(Rule(documents=self.table)) if same_table else _Symbol()


class _Distance(_Symbol):
    """`abs(i - j)`."""

    def __le__(self, size: Any) -> Any:
        return _Condition(Rule(size, size)) if isinstance(size, int) else _Symbol()


class _Chunk(_Symbol):
    """An index minus its row's left padding. Once `size` is set, that divided by the size of a chunk."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size

    def __floordiv__(self, size: Any) -> Any:
        return _Chunk(size) if self.size is None and isinstance(size, int) else _Symbol()

    def __eq__(self, other: Any) -> Any:
        same_size = isinstance(other, _Chunk) and self.size is not None and self.size == other.size
        return _Condition(Rule(chunk=self.size)) if same_size else _Symbol()
