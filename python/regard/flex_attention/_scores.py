"""A score function as arguments of `attention`. Each term takes the cheapest option that can hold it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regard.flex_attention._evaluation import Places, Program, Sizes, view_of
from regard.flex_attention._functions import ScoreFunction
from regard.flex_attention._graph import Node, read, signature
from regard.flex_attention._masks import Band
from regard.flex_attention._plan_cache import PlanCache
from regard.flex_attention._symbols import Trace
from regard.flex_attention._terms import (
    Term,
    as_scale_and_cap,
    as_slopes,
    terms_of,
    total,
    with_float64_joined,
)
from regard.flex_attention._text import MOST_NODES

Maker = Callable[[Sequence[Tensor]], dict[str, Tensor]]

_PLANS = PlanCache()
_MOST_PLANS = 256
_MOST_KEPT_ELEMENTS = 2**25


class ScorePlan:
    """Sorts the terms of a score function by what they depend on, and gives each kind its argument."""

    def __init__(
        self, result: Node, sizes: Sizes, band: Band, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._sizes, self._device = sizes, device
        self._makers: list[Maker] = []
        self.factor = 1.0
        """What the call's `scale` is multiplied by."""
        self.options: dict[str, Any] = {}

        kinds: dict[str, list[Term]] = {
            kind: [] for kind in ("score", "query", "key", "distance", "dense", "other")
        }
        for term in with_float64_joined(terms_of(result)):
            kinds[self._kind_of(term.node)].append(term)
        scores, of_query, of_key, of_distance, dense, others = kinds.values()
        # If broadcasting would make the bias larger than any of its terms, the kernel adds them instead.
        if dense and not any(total(dense + of_key).inputs == term.node.inputs for term in dense):
            dense, others = [], others + dense
        dense += self._add_function(scores, others)
        self._add_bias(dense + of_key, dtype)
        self._add_distances(of_distance, band)

        self.hides_rows = False
        """Whether the query's term may be -inf."""
        if of_query:
            shift = total(of_query)
            self._add_table("shift", shift, sizes.every_pair(), lambda table: table[..., 0])
            # Hiding rows costs a pass over `out`, so learned values that are only added count as finite.
            self.hides_rows = not all(node.op == "load" and node.learned for node, _ in of_query)

    def arguments(self, captured: Sequence[Tensor]) -> dict[str, Tensor]:
        """The tensors for `attention`. There may also be `shift`, the query's term, which `run` applies."""
        return {name: tensor for make in self._makers for name, tensor in make(captured).items()}

    def _kind_of(self, node: Node) -> str:
        if "score" in node.inputs:
            return "score"
        for token in ("query", "key"):
            if node.depends_only_on(token):
                return token
        return (
            "distance" if node.drift == 0 else "dense" if view_of(node, self._sizes.every_pair()) else "other"
        )

    def _add_function(self, scores: list[Term], others: list[Term]) -> list[Term]:
        """Lowers the terms that no table holds. Returns the `others` if they make the function too long."""
        if not others and (plain := as_scale_and_cap(scores)):
            self.factor, self.options["softcap"] = plain
            return []
        function = ScoreFunction(total(scores + others), self._sizes, self._device)
        if len(function.lines) <= MOST_NODES:
            self.options["score_function"] = "; ".join(function.lines)
            self._makers.append(function.arguments())
            return []
        problem = f"score_mod takes {len(function.lines)} steps, and the kernels at most {MOST_NODES}"
        if not others:
            raise NotImplementedError(problem)
        self._add_function(scores, [])
        warnings.warn(f"{problem}. What it adds to the score becomes a dense bias", stacklevel=2)
        return others

    def _add_bias(self, terms: list[Term], dtype: torch.dtype) -> None:
        if not terms:
            return
        bias, places = total(terms), self._sizes.every_pair()
        view, slot = view_of(bias, places), bias.value
        if view is None or "query" not in bias.inputs:
            self._add_table("bias", bias, places, lambda table: table)
            return

        def as_it_is(captured: Sequence[Tensor]) -> dict[str, Tensor]:
            table = view(captured[slot])
            return {"bias": table if table.dtype == dtype else table.float()}

        self._makers.append(as_it_is)

    def _add_distances(self, terms: list[Term], band: Band) -> None:
        sizes = self._sizes
        if len(terms) == 1 and (slopes := as_slopes(terms[0], band)):
            shape = (sizes.batch, sizes.head)
            self._add_table(
                "alibi_slopes", slopes, sizes.every_pair(), lambda table: table[:, :, 0, 0].expand(shape)
            )
        elif terms:
            bias, places = total(terms), sizes.every_distance()
            own: Places = places
            # A hidden distance may give NaN, as under a logarithm, so a visible one takes its place.
            if band != Band() and not view_of(bias, places):
                own = {**places, "key": band.nearest(places["key"], self._device).view(1, 1, 1, -1)}
            self._add_table("relative_bias", bias, own, lambda table: table[:, :, 0])

    def _add_table(self, name: str, node: Node, places: Places, shaped: Callable[[Tensor], Tensor]) -> None:
        """Makes the argument `name` from the node's values at `places`, reshaped by `shaped`."""

        def is_small(node: Node) -> bool:
            return len(places["query"]) == 1 or not {"query", "key"} <= node.inputs

        program = Program([node], places, self._device, is_small)
        self._makers.append(lambda captured: {name: shaped(program(captured)[0])})


def plan_score(trace: Trace, sizes: Sizes, band: Band, query: Tensor) -> ScorePlan:
    dtype, device = query.dtype, query.device
    key = (signature(trace), sizes, band, dtype, device)
    weight = max(1 / _MOST_PLANS, sizes.head * (sizes.query + sizes.key) / _MOST_KEPT_ELEMENTS)
    return _PLANS.get(key, device, lambda: ScorePlan(read(trace), sizes, band, dtype, device), weight)
