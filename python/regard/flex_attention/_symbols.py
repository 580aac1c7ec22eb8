"""Symbols, which stand for a function's arguments and write down what it does with them."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard.flex_attention._pointwise import (
    ALIASES,
    ARITHMETIC,
    COMPARISONS,
    COMPOSITES,
    IN_PLACE,
    OPERATORS,
    POINTWISE,
    REFLECTED,
    UNARY,
    untraceable,
)
from regard.torch._scalars import is_integer

INDICES = ("batch", "head", "query", "key")
_MOST_UNROLLED = 4096
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}  # which PyTorch takes as dtypes


class Trace(NamedTuple):
    """What a function did with its arguments, in types that a custom operator can take."""

    text: str
    """Lines separated by `;`. Each is an operation and its operands' line numbers. The last is the result."""
    integers: Sequence[int]
    reals: Sequence[float]
    """What the lines `integer` and `real` stand for, in order."""
    tensors: Sequence[Tensor]
    """What the lines `load:N` read."""


def on_device(trace: Trace, device: torch.device) -> Trace:
    """Moves captured CPU scalars to `device`, as PyTorch does. Other tensors must be there already."""
    if all(tensor.device == device for tensor in trace.tensors):
        return trace

    def moved(tensor: Tensor) -> Tensor:
        if tensor.device != device and (tensor.dim() or not tensor.is_cpu):
            raise ValueError(
                f"a score_mod or mask_mod captures a tensor on {tensor.device}, and runs on {device}"
            )
        if tensor.device == device or tensor.requires_grad:
            return tensor.to(device)
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)  # a copy would synchronize

    return trace._replace(tensors=[moved(tensor) for tensor in trace.tensors])


class Recorder:
    """Collects the lines, numbers and captured tensors of one trace."""

    def __init__(self, with_score: bool, device: torch.device) -> None:
        self.with_score, self.device = with_score, device
        self.with_grad = with_score and torch.is_grad_enabled()
        self.lines: list[str] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.tensors: list[Tensor] = []

    def begin(self) -> list["Symbol"]:
        """Returns the symbols to call the function with."""
        return [self.write(name) for name in (("score", *INDICES) if self.with_score else INDICES)]

    def finish(self, result: Any) -> Trace:
        if shape := _shape_of(result):
            if math.prod(shape) != 1:
                raise ValueError(f"a score_mod or mask_mod must return a scalar, not shape {list(shape)}")
            result = result[(0,) * len(shape)]
        self.write(f"return {self.line_of(result)}")
        tensors = [t if self.with_score or not t.requires_grad else t.detach() for t in self.tensors]
        return Trace(";".join(self.lines), self.integers, self.reals, tensors)

    def write(self, line: str) -> "Symbol":
        self.lines.append(line)
        return Symbol(self, len(self.lines) - 1)

    def apply(self, operation: str, operands: Sequence[Any]) -> "Symbol":
        for operand in operands:
            operation += f" {self.line_of(operand)}"
        return self.write(operation)

    def line_of(self, value: Any) -> int:
        """The line that holds `value`. A number or a tensor gets a new line."""
        if isinstance(value, Symbol):
            return value.line
        if isinstance(value, Tensor):
            return self.load(value, ()).line
        if isinstance(value, bool):
            return self.write("true" if value else "false").line
        if is_integer(value):
            self.integers.append(value)
            return self.write("integer").line
        if isinstance(value, (float, torch.SymFloat, Real)):
            self.reals.append(float(value))
            return self.write("real").line
        raise untraceable(f"a value of type {type(value).__name__}")

    def has_type_of_score(self, line: int) -> bool:
        """Whether the line is the score, or follows from it with no comparison or cast to another type."""
        found: set[str] = set()
        for n, text in enumerate(self.lines[: line + 1]):
            op, *operands = text.split()
            keeps_type = op == "cast:float32" or (op in POINTWISE and op not in COMPARISONS)
            if op == "score" or (keeps_type and not found.isdisjoint(operands)):
                found.add(str(n))
        return str(line) in found

    def load(self, tensor: Tensor, indices: Sequence[Any]) -> "Symbol":
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return self.apply(f"load:{slot}", indices)
        self.tensors.append(tensor)
        return self.apply(f"load:{len(self.tensors) - 1}", indices)


class Symbol:
    """Stands for a tensor of one element, as each argument of the function is."""

    shape: tuple[int, ...] = ()
    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators of this class

    def __init__(self, recorder: Recorder, line: int) -> None:
        self.recorder = recorder
        self.line = line

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = function.__name__
        if isinstance(function, _REGISTERED):
            namespace, name = str(function).split(".")[:2]
            if (namespace, name) == ("approx", "tanh"):  # attention-gym's faster, approximate tanh
                return arguments[0].recorder.apply("tanh", arguments)
            name = name if namespace == "aten" else f"torch.ops.{namespace}.{name}"
        if function is Tensor.where:
            return Symbol.where(*arguments, **keywords or {})
        return _call(name, arguments, keywords or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: _call(name, (self, *arguments), keywords)

    def __getitem__(self, parts: Any) -> Any:
        return index(self, parts)

    def where(self, condition: Any, other: Any) -> Any:
        return _pointwise("where", condition, self, other)

    def __pos__(self) -> "Symbol":
        return self

    def __matmul__(self, other: Any) -> Any:
        raise untraceable("`@`", "; use torch.dot")

    def __bool__(self) -> bool:
        raise untraceable(
            "a Python branch (if, and, or, not, min, max) on a score or an index",
            "; use torch.where, &, |, ~, torch.minimum or torch.maximum",
        )

    def __index__(self) -> int:
        raise untraceable("a score or an index as a Python number (int, float, math, a list's index)")

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @property
    def dtype(self) -> "TypeOf":
        """A score has a true dtype, so that `torch.finfo(score.dtype)` works, also after it was modified."""
        return torch.float32 if self.recorder.has_type_of_score(self.line) else TypeOf(self)  # type: ignore[return-value]

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Array(Symbol):
    """Stands for a tensor with axes, such as a row of a captured one. Its elements are traced on use."""

    def __init__(self, recorder: Recorder, shape: tuple[int, ...], element: Callable[[Any], Symbol]) -> None:
        super().__init__(recorder, 0)
        self.shape = shape
        self.element = element

    def __iter__(self) -> Any:
        return iter([self[n] for n in range(self.shape[0])])

    @property
    def dtype(self) -> "TypeOf":
        return TypeOf(self.element((0,) * len(self.shape)))


class TypeOf:
    """The dtype of a symbol, which is not known until `_graph.read`. It can only be the target of a cast."""

    def __init__(self, symbol: Any) -> None:
        self.symbol = symbol

    def __eq__(self, other: object) -> bool:
        raise untraceable("a comparison of a traced value's dtype")


_REGISTERED = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))


def _array(recorder: Recorder, shape: Sequence[int], element: Callable[[Any], Symbol]) -> Symbol:
    return Array(recorder, tuple(shape), element) if len(shape) else element(())


def _shape_of(value: Any) -> Sequence[int]:
    return value.shape if isinstance(value, (Symbol, Tensor)) else ()


def _element(recorder: Recorder, value: Any, place: Sequence[Any]) -> Any:
    if isinstance(value, Array):
        return value.element(place)
    return recorder.load(value, place) if isinstance(value, Tensor) else value


def _pointwise(operation: str, *operands: Any) -> Any:
    recorder, rank = None, 0
    for operand in operands:
        if isinstance(operand, Symbol):
            recorder = operand.recorder
        rank = max(rank, len(_shape_of(operand)))
    if recorder is None:
        return POINTWISE[operation](*operands)
    if recorder.with_grad and not torch.is_grad_enabled():
        raise untraceable("a torch.autograd.Function or torch.no_grad", "; use .detach()")
    return _broadcast(recorder, operation, operands, rank) if rank else recorder.apply(operation, operands)


def _broadcast(recorder: Recorder, operation: str, operands: Sequence[Any], rank: int) -> Symbol:
    shapes = [_shape_of(operand) for operand in operands]
    shape = [max([own[axis] for own in shapes if len(own) >= -axis]) for axis in range(-rank, 0)]
    for own in shapes:
        if any(size not in (1, whole) for size, whole in zip(own, shape[rank - len(own) :], strict=True)):
            raise ValueError(f"{operation} cannot broadcast the shape {list(own)} to {shape}")

    def element(place: Sequence[Any]) -> Symbol:
        elements = []
        for operand, own in zip(operands, shapes, strict=True):
            own_place = [0 if size == 1 else n for size, n in zip(own, place[rank - len(own) :], strict=True)]
            elements.append(_element(recorder, operand, own_place))
        return recorder.apply(operation, elements)

    return Array(recorder, tuple(shape), element)


def spelled_out(parts: Sequence[Any], rank: int) -> list[Any]:
    """The parts of an index, with a full slice for each axis that `...` or a short index leaves out."""
    left_out = rank - len([part for part in parts if part is not None and part is not Ellipsis])
    if left_out < 0:
        raise IndexError(f"too many indices for a tensor of {rank} axes")
    gap = min([len(parts), *[n for n, part in enumerate(parts) if part is Ellipsis]])
    return [*parts[:gap], *[slice(None)] * left_out, *parts[gap + 1 :]]


def index(value: Any, parts: Any) -> Symbol:
    """`value[parts]`, where the value or one of the parts is a symbol."""
    parts, sizes = parts if isinstance(parts, tuple) else (parts,), value.shape
    if isinstance(value, Tensor) and len(parts) == len(sizes) and all(type(part) is Symbol for part in parts):
        return parts[0].recorder.load(value, parts)  # type: ignore[no-any-return]  # the usual case
    symbols = [part for part in (value, *parts) if isinstance(part, Symbol)]
    if not symbols or any(isinstance(part, (list, bool)) or _shape_of(part) for part in parts):
        raise untraceable("indexing by a list, a truth value or a tensor with axes")
    recorder = symbols[0].recorder
    shape: list[int] = []
    sources: list[Any] = []  # for each of the value's axes: an index, or the result's axis and its slice
    for part in spelled_out(parts, len(sizes)):
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            size = sizes[len(sources)]
            whole = part.start is None and part.stop is None and part.step is None
            taken = None if whole else range(size)[part]
            sources.append((len(shape), taken))
            shape.append(size if taken is None else len(taken))
        else:
            sources.append(part)

    def element(place: Sequence[Any]) -> Any:
        indices = [_within(place[s[0]], s[1]) if isinstance(s, tuple) else s for s in sources]
        return _element(recorder, value, indices)

    return _array(recorder, shape, element)


def _within(place: Any, taken: range | None) -> Any:
    return place if taken is None else place % len(taken) * taken.step + taken.start


def _reduce(operation: str, value: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    """Unrolls a reduction into pointwise operations."""
    sizes, rank = value.shape, len(value.shape)
    dims = range(rank) if dim is None or not rank else [dim] if isinstance(dim, int) else dim
    axes = [axis % rank for axis in dims]
    count = math.prod([sizes[axis] for axis in axes])
    if not 0 < count <= _MOST_UNROLLED:
        raise untraceable(f"a reduction of {count} elements", f"; it unrolls 1 to {_MOST_UNROLLED}")
    left = [axis for axis in range(rank) if keepdim or axis not in axes]

    def element(place: Sequence[Any]) -> Any:
        choices = [range(sizes[a]) if a in axes else [place[left.index(a)]] for a in range(rank)]
        terms = [_element(value.recorder, value, each) for each in product(*choices)]
        while len(terms) > 1:  # in pairs, which keeps the graph shallow
            pairs = [terms[n : n + 2] for n in range(0, len(terms), 2)]
            terms = [_pointwise(operation, *pair) if len(pair) == 2 else pair[0] for pair in pairs]
        return terms[0]

    return _array(value.recorder, [1 if axis in axes else sizes[axis] for axis in left], element)


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(dtype, TypeOf):
        return _pointwise("cast_like", value, dtype.symbol)
    if isinstance(value, Tensor):
        return value.to(dtype)
    dtype = _PYTHON_TYPES.get(dtype, dtype)
    return _pointwise(f"cast:{str(dtype).removeprefix('torch.')}", value)


def _to(value: Any, *arguments: Any, **keywords: Any) -> Any:
    """A device changes nothing, since the function runs where attention does."""
    for target in (*arguments, keywords.get("dtype")):
        if isinstance(target, (Symbol, Tensor)):
            return _cast(value, target.dtype)
        if isinstance(target, (torch.dtype, TypeOf)) or target in _PYTHON_TYPES:
            return _cast(value, target)
    return value


def _type(value: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
    """`dtype` may also be a class such as `torch.LongTensor`, or its name, which is what Dynamo passes."""
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype.rpartition(".")[2], dtype)
    dtype = getattr(dtype, "dtype", dtype)
    if not isinstance(dtype, (torch.dtype, TypeOf)) and dtype not in _PYTHON_TYPES:
        raise untraceable(f"`type({dtype!r})`", "; use `to` with a torch.dtype")
    return _cast(value, dtype)


def _embedding(indices: Any, weight: Tensor, **options: Any) -> Symbol:
    for name in ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"):
        if options.get(name) is not None and options[name] is not False:
            raise untraceable(f"`embedding` with {name}", "; index its weight")
    return index(weight, indices)


def _full(like: Symbol, size: Sequence[int], fill_value: Any, dtype: Any = None, device: Any = None) -> Any:
    recorder = like.recorder
    filled = _cast(Symbol(recorder, recorder.line_of(fill_value)), like.dtype if dtype is None else dtype)
    return _array(recorder, size, lambda place: filled)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return (a - _pointwise("fmod", a, b)) // b
    return _pointwise({None: "div", "floor": "floor_divide"}[rounding_mode], a, b)


def _sum(value: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _reduce("add", _pointwise("widen", value), dim, keepdim)


def _mean(value: Any, dim: Any = None, keepdim: bool = False) -> Any:
    total: Any = _sum(value, dim, keepdim)
    return total / (math.prod(value.shape) // math.prod(total.shape))


def _extreme(operation: str) -> Callable[..., Any]:
    def extreme(value: Any, other: Any = None) -> Any:
        if other is not None and not isinstance(other, (Symbol, Tensor)):
            raise untraceable("min or max along an axis", "; use amin or amax")
        return _reduce(operation, value) if other is None else _pointwise(operation, value, other)

    return extreme


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    smooth = _pointwise("softplus", x) if beta == 1 else _pointwise("softplus", x * beta) / beta
    return smooth if threshold == 20 else torch.where(x * beta > threshold, x, smooth)


def _unsqueeze(value: Any, dim: int) -> Any:
    return value[(*[slice(None)] * (dim % (len(value.shape) + 1)), None)]


_COMPOSITES: dict[str, Callable[..., Any]] = {
    **COMPOSITES,
    "__getitem__": index,
    "embedding": _embedding,
    "unsqueeze": _unsqueeze,
    "to": _to,
    "type": _type,
    "type_as": _to,
    "new_full": _full,
    "new_ones": lambda x, size, **keywords: _full(x, size, 1, **keywords),
    "new_zeros": lambda x, size, **keywords: _full(x, size, 0, **keywords),
    "new_tensor": lambda x, data, **keywords: _full(x, (), data, **keywords),
    "full_like": lambda x, fill_value, **keywords: _full(x, x.shape, fill_value, **keywords),
    "ones_like": lambda x, **keywords: _full(x, x.shape, 1, **keywords),
    "zeros_like": lambda x, **keywords: _full(x, x.shape, 0, **keywords),
    "add": lambda a, b, alpha=None: _pointwise("add", a, b if alpha is None else b * alpha),
    "sub": lambda a, b, alpha=None: _pointwise("sub", a, b if alpha is None else b * alpha),
    "rsub": lambda a, b, alpha=None: _pointwise("sub", b, a if alpha is None else a * alpha),
    "div": _divide,
    "clamp_min": lambda x, min: _pointwise("clamp_min", x, min),
    "clamp_max": lambda x, max: _pointwise("clamp_max", x, max),
    "softplus": _softplus,
    "sum": _sum,
    "mean": _mean,
    "any": lambda x, dim=None, keepdim=False: _reduce("bitwise_or", x.bool(), dim, keepdim),
    "all": lambda x, dim=None, keepdim=False: _reduce("bitwise_and", x.bool(), dim, keepdim),
    "amin": lambda x, dim=None, keepdim=False: _reduce("minimum", x, dim, keepdim),
    "amax": lambda x, dim=None, keepdim=False: _reduce("maximum", x, dim, keepdim),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
}

_OPERANDS = ("condition", "input", "other", "exponent")


def _call(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Traces the function or method of PyTorch's that has this name."""
    if name in REFLECTED:
        return _pointwise(REFLECTED[name], arguments[1], arguments[0])
    name = ALIASES.get(name, name)
    if (name in IN_PLACE or name.endswith("_")) and arguments and type(arguments[0]) is Symbol:
        arguments[0].line = _call(IN_PLACE.get(name, name[:-1]), arguments, keywords).line
        return arguments[0]
    if keywords:
        arguments = [*arguments, *[keywords[operand] for operand in _OPERANDS if operand in keywords]]
        keywords = {key: value for key, value in keywords.items() if key not in _OPERANDS}
    if name in _COMPOSITES:
        return _COMPOSITES[name](*arguments, **keywords)
    if name not in POINTWISE or keywords:
        raise untraceable(f"`{name}`" + "".join([f" with {key}" for key in keywords]))
    return _pointwise(name, *arguments)


def _define_operator(python_name: str, name: str) -> None:
    def unary(self: Symbol) -> Any:
        return _pointwise(name, self)

    def binary(self: Symbol, other: Any) -> Any:
        return _pointwise(name, self, other)

    def reflected(self: Symbol, other: Any) -> Any:
        return _pointwise(name, other, self)

    setattr(Symbol, f"__{python_name}__", unary if python_name in UNARY else binary)
    if python_name in ARITHMETIC:
        setattr(Symbol, f"__r{python_name}__", reflected)


for _python_name, _name in OPERATORS.items():
    _define_operator(_python_name, _name)
