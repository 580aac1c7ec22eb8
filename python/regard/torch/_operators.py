"""The operations as `torch.library` operators, for compilers, transforms and dispatch modes.

Their arguments are those of the table. Plain eager calls go around them.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from regard._arguments import (
    ARGUMENTS,
    COTANGENTS,
    DEFAULTS,
    GRADIENTS,
    INPUTS,
    LAYOUTS,
    OUTPUT_TANGENTS,
    OUTPUTS,
    PRECISIONS,
    TANGENTS,
    UNCOMPUTED_TANGENTS,
    Options,
    choice,
    forward_call,
    read_by,
    require_derivative,
)
from regard._native import check_options
from regard._shapes import Spec, result_spec
from regard.torch._launch import Names, Tensors, launch
from regard.torch._refusals import require_dense_beside
from regard.torch._scalars import with_plain_numbers
from regard.torch._vmap import map_over

LIBRARY = torch.library.Library("regard", "FRAGMENT")

# By an option's kind: its type in a schema, and the Python types that the dispatcher passes on unchanged.
_KINDS: dict[str, tuple[str, tuple[type, ...]]] = {
    "flag": ("bool", (int, SymBool)),
    "real": ("float", (float, int, SymFloat, SymInt)),
    "integer": ("SymInt", (int, SymInt)),
    "origin": ("SymInt[]", (tuple,)),
    **dict.fromkeys(("layout", "align", "precision", "text"), ("str", (str,))),
}

# Exported programs pass arguments by position. So rows after `dropout_origin` go last in each schema, with
# defaults, and a program that was saved without them still loads.
_ROWS = [name for name in ARGUMENTS if name in INPUTS or name in DEFAULTS]
_FIRST = _ROWS[: _ROWS.index("dropout_origin") + 1]
_TENSORS, _OPTIONS = ([name for name in _FIRST if name in kind] for kind in (INPUTS, DEFAULTS))
_LATER = _ROWS[len(_FIRST) :]
_SAVED = ("out", "stats")
_TANGENTS = [name for name in TANGENTS if name not in UNCOMPUTED_TANGENTS]


class Operator(NamedTuple):
    """One operator's schema. It converts between positional arguments and dicts of options and tensors."""

    operation: str
    parameters: Names
    results: Names = ()
    """If empty, the operator returns a list of the gradients that its argument `wanted` selects."""

    def flatten(self, options: Options, tensors: Tensors, results: Names = ()) -> list[Any]:
        call = {**DEFAULTS, **options, **tensors, "wanted": [name in results for name in GRADIENTS]}
        return [call.get(name) for name in self.parameters]

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Options, Tensors, Names]:
        """The options, tensors and results' names. The dispatcher omits trailing default arguments."""
        call = dict(zip(self.parameters, arguments, strict=False))
        options = {name: call.pop(name, default) for name, default in DEFAULTS.items()}
        options["dropout_origin"] = tuple(options["dropout_origin"])
        gradients = tuple(compress(GRADIENTS, call.pop("wanted", ())))
        tensors = {name: tensor for name, tensor in call.items() if tensor is not None}
        return options, tensors, self.results or gradients


OPERATORS = {
    "forward": Operator("forward", (*_TENSORS, *_OPTIONS, *_LATER), OUTPUTS),
    # A separate operator, since exported programs also rely on the number of `forward`'s results.
    "forward_with_max": Operator("forward", (*_TENSORS, *_OPTIONS, *_LATER), (*OUTPUTS, "max_scores")),
    "backward": Operator("backward", (*_TENSORS, *_SAVED, *COTANGENTS, *_OPTIONS, "wanted", *_LATER)),
    "tangent": Operator("tangent", (*_TENSORS, *_SAVED, *_TANGENTS, *_OPTIONS, *_LATER), OUTPUT_TANGENTS),
    "forward_with_tangent": Operator(
        "tangent", (*_TENSORS, *_TANGENTS, *_OPTIONS, *_LATER), (*OUTPUTS, *OUTPUT_TANGENTS)
    ),
    "second": Operator(
        "second",
        (*_TENSORS, *_SAVED, *COTANGENTS, *_TANGENTS, *OUTPUT_TANGENTS, *_OPTIONS, "wanted", *_LATER),
    ),
}


def dispatch(operation: str, options: Options, tensors: Tensors, results: Names) -> Sequence[Tensor]:
    """Like `launch`, but differentiable."""
    require_derivative(operation, options, tensors)
    options = with_plain_numbers(options)
    check(options, tensors)
    name = "forward_with_max" if "max_scores" in results else operation
    name = "forward_with_tangent" if operation == "tangent" and "out" in results else name
    computed = getattr(torch.ops.regard, name)(*OPERATORS[name].flatten(options, tensors, results))
    order = OPERATORS[name].results or [gradient for gradient in GRADIENTS if gradient in results]
    return [computed[order.index(result)] for result in results]


def check(options: Options, tensors: Tensors) -> None:
    """Raises the errors of `launch` for bad input that would not reach it through the dispatcher.

    The dispatcher silently converts some options, such as a tensor to a float, and routes by the tensors'
    devices and layouts.
    """
    for name, value in options.items():
        if not isinstance(value, _KINDS[ARGUMENTS[name].kind][1]) and value is not DEFAULTS[name]:
            check_options({name: value})
    layout = options["layout"]
    choice("layout", layout, LAYOUTS)
    choice("precision", options.get("precision"), PRECISIONS)
    require_dense_beside("q", tensors)
    for name, tensor in tensors.items():
        if (name == "q" and tensor.dim() != len(layout)) or (name == "v" and tensor.dim() == 0):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; {layout!r} has {len(layout)} axes")


def _fake(operation: str, options: Options, tensors: Tensors, results: Names) -> list[Tensor]:
    """The fake kernel: empty results with the strides that `launch` gives them."""
    check(options, tensors)  # a call with one meta tensor among real ones comes here too
    inputs = {n: Spec(str(t.dtype).removeprefix("torch."), t.shape, t.stride()) for n, t in tensors.items()}
    specs = [result_spec(name, options["layout"], inputs) for name in results]
    return [tensors["q"].new_empty_strided(s.shape, s.strides, dtype=getattr(torch, s.dtype)) for s in specs]


def _declare(name: str) -> str:
    """A parameter as a schema spells it."""
    if name == "wanted":
        return "bool[] wanted"
    default = DEFAULTS.get(name)
    kind = _KINDS[ARGUMENTS[name].kind][0] if name in DEFAULTS else "Tensor"
    return f"{kind}{'?' if default is None else ''} {name}{f'={default}' if name in _LATER else ''}"


def _define(name: str, operator: Operator) -> None:
    returned = tuple if operator.results else list
    parameters = ", ".join(map(_declare, operator.parameters))

    def compute(kernel: Any, *arguments: Any) -> Any:
        options, tensors, results = operator.unflatten(arguments)
        return returned(kernel(operator.operation, options, read_by(operator.operation, tensors), results))

    def batched(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        mapped = {n: dim for n, dim in zip(operator.parameters, dims, strict=False) if type(dim) is int}
        options, tensors, names = operator.unflatten(arguments)
        shared: Tensors = {}
        if name == "forward_with_tangent" and mapped.keys().isdisjoint(INPUTS):
            # Only tangents are mapped, as in `jacfwd`. Forward's results must not come out mapped.
            shared = dict(
                zip(OUTPUTS, dispatch("forward", options, forward_call(tensors), OUTPUTS), strict=True)
            )
            tensors, names = tensors | {saved: shared[saved] for saved in _SAVED}, OUTPUT_TANGENTS
        results = map_over(
            partial(dispatch, operator.operation), info.batch_size, mapped, options, tensors, names
        )
        return returned([*shared.values(), *results]), returned([None] * len(shared) + [0] * len(results))

    # The results' strides follow the inputs', so a compiler must not change those.
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    LIBRARY.define(f"{name}({parameters}) -> {_tuple_of(operator.results) or 'Tensor[]'}", tags=tags)
    LIBRARY.impl(name, partial(compute, launch), "CompositeExplicitAutograd")
    torch.library.register_fake(f"regard::{name}", partial(compute, _fake), lib=LIBRARY)
    torch.library.register_vmap(f"regard::{name}", batched, lib=LIBRARY)
    if not operator.results:
        _define_looped(name, parameters)


def _tuple_of(results: Collection[str]) -> str:
    return f"({', '.join(['Tensor'] * len(results))})" if results else ""


def _define_looped(name: str, parameters: str) -> None:
    """Supports `is_grads_batched`, which uses PyTorch's older `vmap`.

    That cannot loop over an operator that returns a list. So it gets a twin that returns a padded tuple.
    """

    def padded(*arguments: Any) -> tuple[Tensor | None, ...]:
        return (*getattr(torch.ops.regard, name)(*arguments), *[None] * len(GRADIENTS))[: len(GRADIENTS)]

    def looped(*arguments: Any) -> list[Tensor]:
        gradients = getattr(torch.ops.regard, f"padded_{name}")(*arguments)
        return [gradient for gradient in gradients if gradient is not None]

    LIBRARY.define(f"padded_{name}({parameters}) -> {_tuple_of(GRADIENTS)}")
    LIBRARY.impl(f"padded_{name}", padded, "CompositeImplicitAutograd")
    LIBRARY.impl(name, looped, "Batched")


for _name, _operator in OPERATORS.items():
    _define(_name, _operator)
