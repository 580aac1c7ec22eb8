"""A traced function as a graph, whose nodes know their type and what they depend on."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard.flex_attention._pointwise import COMPARISONS, POINTWISE
from regard.flex_attention._private import needs_gradient
from regard.flex_attention._symbols import INDICES, Trace

_SERIALS = count()
_GROWING = ("mul", "pow", "bitwise_left_shift")


class Affine(NamedTuple):
    """An integer that is a constant plus a multiple of each index."""

    batch: int = 0
    head: int = 0
    query: int = 0
    key: int = 0
    constant: int = 0

    def plus(self, other: "Affine", factor: int = 1) -> "Affine":
        return Affine(*(a + factor * b for a, b in zip(self, other, strict=True)))


class Node:
    """One operation. `op` is a key of `POINTWISE`, "score", one of `INDICES`, or one of these:

    number: a Python number, its `value`.
    cast: its operand in the node's type.
    within: its operand as an index of an axis of `value` elements. It is clamped, and may still be negative.
    load: an element of the captured tensor whose slot is `value`, or of the tensor `value`.

    Attributes:
        inputs: which of "score" and `INDICES` the node depends on.
        captures: whether it depends on a captured tensor, whose values may change from call to call.
        learned: whether a gradient flows from it to a captured tensor.
        affine: its value as an affine function of the indices, if it is one.
        drift: how much it grows when the query and the key both grow by 1, if that is a constant. A node
            with a drift of 0 depends on the two only through their distance.
    """

    def __init__(
        self,
        op: str,
        operands: Sequence["Node"],
        dtype: torch.dtype,
        value: Any = None,
        learned: bool = False,
    ) -> None:
        self.op, self.operands, self.dtype, self.value = op, tuple(operands), dtype, value
        self.serial = next(_SERIALS)
        own = {op} if op == "score" or op in INDICES else ()
        self.inputs: frozenset[str] = frozenset(own).union(*(operand.inputs for operand in operands))
        self.captures: bool = (op == "load" and type(value) is int) or any(o.captures for o in operands)
        self.learned: bool = learned or (
            dtype.is_floating_point and op != "detach" and any(operand.learned for operand in operands)
        )
        self.affine: Affine | None = _affine(self)
        self.drift: int | None = _drift(self)

    def depends_only_on(self, *inputs: str) -> bool:
        """Whether the node depends on nothing but `inputs`, the batch entry and the head."""
        return self.inputs <= {"batch", "head", *inputs}

    @property
    def token(self) -> str | None:
        """Which of "query" and "key" the node depends on, if on just one, and not on the score."""
        return next((t for t in ("query", "key") if t in self.inputs and self.depends_only_on(t)), None)


def _affine(node: Node) -> Affine | None:
    op, forms = node.op, [operand.affine for operand in node.operands if operand.affine is not None]
    if node.dtype not in (torch.int32, torch.int64) or len(forms) < len(node.operands):
        return None
    if op in INDICES or op == "number":
        return Affine(**{op: 1}) if op in INDICES else Affine(constant=node.value)
    if op in ("add", "sub"):
        return forms[0].plus(forms[1], 1 if op == "add" else -1)
    if op == "mul" and not all(operand.inputs for operand in node.operands):
        form, factor = forms if node.operands[0].inputs else reversed(forms)
        return Affine().plus(form, factor.constant)
    return Affine().plus(forms[0], -1 if op == "neg" else 1) if op in ("neg", "cast") else None


def _drift(node: Node) -> int | None:
    op, drifts = node.op, [operand.drift for operand in node.operands if operand.drift is not None]
    if op == "score" or len(drifts) < len(node.operands):
        return None
    if op in ("query", "key"):
        return 1
    if not any(drifts) or (op in COMPARISONS and drifts[0] == drifts[1]):
        return 0
    if op in ("add", "sub"):
        return drifts[0] + drifts[1] if op == "add" else drifts[0] - drifts[1]
    if op == "cast":
        # A narrow integer wraps, and a real is rounded towards 0, which depends on its sign.
        rounds = node.operands[0].dtype.is_floating_point and not node.dtype.is_floating_point
        return None if rounds or node.dtype.itemsize < 4 else drifts[0]
    return -drifts[0] if op == "neg" else None


def number(value: float) -> Node:
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float32}[type(value)]
    return Node("number", (), dtype, value)


def widened(dtype: torch.dtype) -> torch.dtype:
    """As in PyTorch's kernels, nothing is computed in fewer bits than float32."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


def cast(node: Node, dtype: torch.dtype) -> Node:
    dtype = widened(dtype)
    return node if node.dtype == dtype and node.op != "number" else Node("cast", [node], dtype)


def apply(op: str, *operands: Node) -> Node:
    """A pointwise operation, with the result type that PyTorch gives it."""
    if all(operand.op == "number" for operand in operands):
        operands = (cast(operands[0], operands[0].dtype), *operands[1:])
    kinds: tuple[Any, ...] = tuple(type(o.value) if o.op == "number" else o.dtype for o in operands)
    dtype = _result_type(op, kinds)
    if dtype.is_floating_point and not any(o.dtype.is_floating_point and o.op != "number" for o in operands):
        # No operand is a real tensor, so without this cast `torch.set_default_dtype` would pick the type.
        dtype, first = torch.float32, int(op == "where")
        operands = (*operands[:first], cast(operands[first], dtype), *operands[first + 1 :])
    return Node(op, operands, dtype)


@cache
def _result_type(op: str, kinds: tuple[Any, ...]) -> torch.dtype:
    samples = (
        kind(1) if isinstance(kind, type) else torch.ones(1, dtype=kind, device="cpu") for kind in kinds
    )
    dtype: torch.dtype = POINTWISE[op](*samples).dtype
    return dtype


def load(source: int | Tensor, like: Tensor, indices: Sequence[Node]) -> Node:
    """An element of a tensor shaped as `like`. `source` is a captured tensor's slot, or a fixed tensor."""
    if like.numel() == 0:
        raise IndexError(f"a score_mod or mask_mod indexes an empty tensor, of shape {list(like.shape)}")
    for index in indices:
        if index.dtype.is_floating_point or index.dtype == torch.bool:
            raise IndexError(
                f"a score_mod or mask_mod indexes a tensor by {index.dtype}, and not by an integer"
            )
    places = [Node("within", [index], torch.int64, n) for index, n in zip(indices, like.shape, strict=True)]
    return Node("load", places, widened(like.dtype), source, needs_gradient(like))


def signature(trace: Trace) -> Hashable:
    """A cache key: everything in the trace that `read` depends on, which excludes the tensors' values."""
    tensors = [(tensor.shape, tensor.dtype, needs_gradient(tensor)) for tensor in trace.tensors]
    return trace.text, *trace.integers, *trace.reals, *tensors


def read(trace: Trace) -> Node:
    """Parses a trace into a graph, and returns the node of its result."""
    lines = [line.split() for line in trace.text.split(";")]
    # Indices are int32, which is quicker, unless a product, a power, a shift or a large number may overflow.
    grows = any(line[0] in _GROWING for line in lines) or any(abs(n) >= 2**30 for n in trace.integers)
    index_type = torch.int64 if grows else torch.int32
    integers, reals = iter(trace.integers), iter(trace.reals)

    def make(name: str, *operands: Node) -> Node:
        op, _, detail = name.partition(":")
        special: dict[str, Callable[[], Node]] = {
            "score": lambda: Node(op, (), torch.float32),
            **dict.fromkeys(INDICES, lambda: Node(op, (), index_type)),
            **dict.fromkeys(("true", "false"), lambda: number(op == "true")),
            "integer": lambda: number(int(next(integers))),
            "real": lambda: number(next(reals)),
            "load": lambda: load(int(detail), trace.tensors[int(detail)], operands),
            "cast": lambda: cast(operands[0], getattr(torch, detail)),
            "cast_like": lambda: cast(operands[0], operands[1].dtype),
            "widen": lambda: cast(operands[0], torch.promote_types(operands[0].dtype, torch.int64)),
            "return": lambda: cast(operands[0], operands[0].dtype),
        }
        return special[op]() if op in special else apply(op, *operands)

    nodes: list[Node] = []
    known: dict[Hashable, Node] = {}
    for name, *places in lines:
        operands = tuple(nodes[int(place)] for place in places)
        # Numbers stay apart even where they are equal, so that the graph's form does not depend on them.
        if not operands or (name, operands) not in known:
            known[name, operands] = make(name, *operands)
        nodes.append(known[name, operands])
    return nodes[-1]


def in_order(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and what they are made from, each after its operands."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += () if is_leaf(node) else node.operands
    return sorted(found, key=lambda node: node.serial)
