"""Activation checkpointing repeats calls during backward, when a patch may have begun or ended since forward.

A repeated call must run on the same implementation and in the same precision as the first, or its saved
tensors and its dropout would differ. Autograd numbers its nodes as it makes them, so the running node's
number tells under which patch the first call was made.
"""

import math
from collections import deque
from collections.abc import Collection
from itertools import count
from operator import attrgetter
from threading import get_ident

from regard.torch._private import may_be_recomputed, next_node_number, running_node_number

_serials = count()


class Span:
    """A patch's precision and its node numbers. If numbers cannot identify its calls, all count."""

    def __init__(self, precision: str | None) -> None:
        self.precision, self.serial = precision, next(_serials)
        self._thread, self._repeats = get_ident(), False
        itself_repeated = running_node_number() is not None or may_be_recomputed()
        self._first: int | None = None if itself_repeated else next_node_number()
        self._end = math.inf

    def __contains__(self, number: int) -> bool:
        return self._first is None or self._first <= number < self._end

    def expect_repeats(self) -> None:
        self._repeats = True
        if get_ident() != self._thread:  # each thread numbers its own nodes
            self._first = None

    def end(self) -> None:
        if self._repeats and self._first is not None:
            self._end = next_node_number()
            ended.appendleft(self)


ended: deque[Span] = deque(maxlen=1024)
"""The latest patches that have ended, but whose calls may still be repeated."""


def newest_over_call(spans: Collection[Span]) -> Span | None:
    """The newest patch that the call being made falls under, or did when it was first made."""
    number = running_node_number()
    over = spans if number is None else [span for span in (*spans, *ended) if number in span]
    if over and may_be_recomputed():
        for span in spans:
            span.expect_repeats()
    return max(over, key=attrgetter("serial"), default=None)
