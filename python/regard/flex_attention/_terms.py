"""Takes a score function apart into the terms of a sum, and recognises those that have an option."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from regard.flex_attention._graph import Affine, Node, apply, cast, in_order, number
from regard.flex_attention._masks import Band


class Term(NamedTuple):
    node: Node
    sign: int = 1


def terms_of(result: Node) -> list[Term]:
    """Terms whose sum is `result`. Each node is split once, however many others use it."""
    terms: dict[Node, list[Term]] = {}
    for node in in_order([result]):
        terms[node] = _split(node, terms) or [Term(node)]
    return terms[result]


def _split(node: Node, terms: Mapping[Node, list[Term]]) -> list[Term]:
    """The node's terms, given those of its operands. Empty if it is not a sum."""
    if not node.dtype.is_floating_point or _is_one_table(node):
        return []
    if node.op == "cast":
        return terms[node.operands[0]]
    if node.op == "neg":
        return _negated(terms[node.operands[0]])
    if node.op in ("add", "sub"):
        left, right = (terms[operand] for operand in node.operands)
        return left + (right if node.op == "add" else _negated(right))
    if (scaled := _scaled_by_number(node)) and "score" in node.inputs and len(terms[scaled[0]]) > 1:
        return [Term(apply("mul", term.node, number(scaled[1])), term.sign) for term in terms[scaled[0]]]
    if node.op == "where" and "score" not in node.operands[0].inputs:
        return _outside_the_choice(node, terms)
    return []


def total(terms: Sequence[Term], dtype: torch.dtype = torch.float32) -> Node:
    """The sum of the terms, cast to `dtype`."""
    if not terms:
        return cast(number(0), dtype)
    first, *others = sorted(terms, key=lambda term: -term.sign)
    result = first.node if first.node.dtype.is_floating_point else cast(first.node, torch.float32)
    result = result if first.sign > 0 else apply("neg", result)
    for node, sign in others:
        is_bool = node.dtype == torch.bool  # which PyTorch refuses to subtract
        result = apply("add" if sign > 0 else "sub", result, cast(node, torch.float32) if is_bool else node)
    return cast(result, dtype)


def with_float64_joined(terms: list[Term]) -> list[Term]:
    """Makes one term of the query's and the key's float64 terms, which may cancel, as in `t[j] - t[i]`."""
    wide = [term for term in terms if term.node.dtype == torch.float64]
    of_query, of_key = ([term for term in wide if term.node.token == token] for token in ("query", "key"))
    if not of_query or not of_key:
        return terms
    joined = apply("add", total(of_query, torch.float64), total(of_key, torch.float64))
    return [*(term for term in terms if term not in of_query + of_key), Term(joined)]


def _is_one_table(node: Node) -> bool:
    """Whether a table of linear size holds the node, so that splitting it would gain nothing."""
    return node.depends_only_on("query") or node.depends_only_on("key") or node.drift == 0


def _negated(terms: Sequence[Term]) -> list[Term]:
    return [Term(node, -sign) for node, sign in terms]


def _number_in(node: Node) -> float | None:
    if node.op == "cast" and node.dtype.is_floating_point:
        return _number_in(node.operands[0])
    return float(node.value) if node.op == "number" else None


def _scaled_by_number(node: Node) -> tuple[Node, float] | None:
    """(x, c) if the node is x times a finite number c other than 0."""
    if node.op not in ("mul", "div"):
        return (node.operands[0], -1.0) if node.op == "neg" else None
    a, b = node.operands
    for rest, factor in ((a, _number_in(b)), (b, _number_in(a) if node.op == "mul" else None)):
        if factor and math.isfinite(factor):
            return rest, factor if node.op == "mul" else 1 / factor
    return None


def _outside_the_choice(where: Node, terms: Mapping[Node, list[Term]]) -> list[Term]:
    """Rewrites where(c, s + x, s + y) as s + where(c, x, y). A branch of -inf counts as s + -inf.

    Returns no terms if the branches use the score differently.
    """
    condition, *branches = where.operands
    scores, rests = [], []
    for branch in branches:
        if _number_in(branch) != -math.inf:
            scores.append([term for term in terms[branch] if "score" in term.node.inputs])
        rests.append([term for term in terms[branch] if "score" not in term.node.inputs])
    # Only a scale or a cap may move out. Another function may be NaN where `where` would have discarded it.
    if not scores or not scores[0] or scores[0] != scores[-1] or not as_scale_and_cap(scores[0]):
        return []
    return [*scores[0], Term(apply("where", condition, *map(total, rests)))]


def _factor_out(node: Node) -> tuple[Node, float]:
    if scaled := _scaled_by_number(node):
        rest, factor = _factor_out(scaled[0])
        return rest, factor * scaled[1]
    return node, 1.0


def as_scale_and_cap(terms: Sequence[Term]) -> tuple[float, float | None] | None:
    """(factor of `scale`, `softcap`), if the terms are a multiple of the score or of its scaled tanh."""
    parts = [_factor_out(term.node) for term in terms]
    outer = sum(factor * term.sign for term, (_, factor) in zip(terms, parts, strict=True))
    if all(node.op == "score" for node, _ in parts):
        return outer, None
    if len(parts) == 1 and parts[0][0].op == "tanh":
        node, inner = _factor_out(parts[0][0].operands[0])
        return (outer * inner, abs(outer)) if node.op == "score" else None
    return None


def _factors(node: Node) -> list[Node]:
    """Splits a product into factors. One that is affine, or depends on neither token, stays whole."""
    if node.depends_only_on() or node.affine is not None:
        return [node]
    if node.op == "mul":
        return [factor for operand in node.operands for factor in _factors(operand)]
    if node.op == "div" and node.operands[1].depends_only_on():
        return [*_factors(node.operands[0]), apply("div", number(1), node.operands[1])]
    if node.op == "neg":
        return [*_factors(node.operands[0]), number(-1)]
    is_exact = node.op == "cast" and node.dtype.is_floating_point
    return _factors(node.operands[0]) if is_exact else [node]


def as_slopes(term: Term, band: Band) -> Node | None:
    """ALiBi's slopes, if at every visible key the term is a multiple of the distance from the diagonal."""
    factors = _factors(term.node)
    moving = [factor for factor in factors if not factor.depends_only_on()]
    if term.node.learned or len(moving) != 1:  # slopes have no gradient
        return None
    is_absolute = moving[0].op == "abs"
    affine = (moving[0].operands[0] if is_absolute else moving[0]).affine
    if affine is None or affine != Affine().plus(Affine(query=1, key=-1, constant=band.shift), affine.query):
        return None
    if not is_absolute and band.right != 0:
        return None
    slope = -term.sign * (abs(affine.query) if is_absolute else affine.query)
    fixed = [factor for factor in factors if factor.depends_only_on()]
    return cast(reduce(lambda a, b: apply("mul", a, b), fixed, number(float(slope))), torch.float32)
