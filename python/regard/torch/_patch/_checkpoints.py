"""Activation checkpointing repeats calls during backward, when a patch may have begun or ended since forward.

A repeated call must run on the same implementation as the first, or its saved tensors and its dropout would
differ. Autograd numbers its nodes as it makes them, so the running node's number tells whether the first call
was made under a patch.
"""

from collections import deque
from collections.abc import Collection
from threading import get_ident

from regard.torch._private import may_be_recomputed, next_node_number, running_node_number

ended: deque[range] = deque(maxlen=1024)
"""The node numbers of the latest patches that have ended, but whose calls may still be repeated."""


class Span:
    """The node numbers of a patch that is in effect. If numbers cannot identify its calls, all count."""

    def __init__(self) -> None:
        self._thread, self._repeats = get_ident(), False
        itself_repeated = running_node_number() is not None or may_be_recomputed()
        self._first: int | None = None if itself_repeated else next_node_number()

    def __contains__(self, number: int) -> bool:
        return self._first is None or number >= self._first

    def expect_repeats(self) -> None:
        self._repeats = True
        if get_ident() != self._thread:  # each thread numbers its own nodes
            self._first = None

    def end(self) -> None:
        if self._repeats and self._first is not None:
            ended.appendleft(range(self._first, next_node_number()))


def is_patched(spans: Collection[Span]) -> bool:
    """Whether the call being made falls under a patch, or did when it was first made."""
    if (number := running_node_number()) is None:
        patched = bool(spans)
    else:
        patched = any(number in span for span in spans) or any(number in nodes for nodes in tuple(ended))
    if patched and may_be_recomputed():
        for span in spans:
            span.expect_repeats()
    return patched
