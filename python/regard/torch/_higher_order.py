"""Autograd nodes for the operators `backward`, `tangent` (the JVP) and `second`.

The second pass takes the inputs' tangents and dout. It computes the total derivative of backward along those
tangents, which is also the gradient of the JVP by the inputs. That total already covers the paths through the
results that it reuses (out, stats, tout and tlse), so autograd must not follow those paths again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from regard._arguments import (
    COTANGENTS,
    FORWARD_OVER_FORWARD,
    GRADIENT_OF,
    GRADIENTS,
    INPUTS,
    OUTPUT_TANGENTS,
    TANGENT_OF,
    TANGENTS,
    Options,
    forward_call,
)
from regard.torch._launch import Names, Tensors
from regard.torch._operators import LIBRARY, OPERATORS, dispatch
from regard.torch._private import Derivative, primal_of, register_derivative, with_outer_forward_mode

_REUSED = ("out", "stats", *OUTPUT_TANGENTS)

Optionals = Sequence[Tensor | None]


def _given(names: Iterable[str], values: Optionals) -> Tensors:
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


def _renamed(names: Mapping[str, str], name: str, kind: str) -> str:
    if name not in names:
        raise NotImplementedError(f"attention has no {kind} for {name}; detach it")
    return names[name]


def tangents_in(names: Iterable[str], tangents: Optionals) -> Tensors:
    """Of the tangents of `names`, those that belong to the problem's inputs, named "tq" and so on."""
    given = _given(names, tangents)
    return {_renamed(TANGENT_OF, name, "derivative"): given[name] for name in given if name in INPUTS}


def tangents_of_outputs(options: Options, tensors: Tensors) -> Tensors:
    """tout and tlse, for the tangents among `tensors`."""
    results = dispatch("tangent", options, forward_call(tensors, *TANGENTS), OUTPUT_TANGENTS)
    return dict(zip(OUTPUT_TANGENTS, results, strict=True))


def _gradients(operation: str, options: Options, tensors: Tensors, inputs: Iterable[str]) -> Tensors:
    """Runs "backward" or "second" for these inputs. Each result is keyed by its input's name."""
    wanted = {name: _renamed(GRADIENT_OF, name, "gradient") for name in inputs}
    if not wanted:
        return {}
    if "dout" not in tensors:
        tensors = tensors | {"dout": torch.zeros_like(tensors["out"])}
    return dict(zip(wanted, dispatch(operation, options, tensors, tuple(wanted.values())), strict=True))


def _second(options: Options, tensors: Tensors, inputs: Iterable[str]) -> Tensors:
    """The second pass for the tangents among `tensors`, with tout and tlse beside its results."""
    output_tangents = tangents_of_outputs(options, tensors)
    return output_tangents | _gradients("second", options, tensors | output_tangents, inputs)


@contextmanager
def saved_for_jvp(ctx: Any) -> Iterator[Tensors]:
    """Gives a `jvp` method the saved tensors, and keeps enclosing levels of forward mode on while it runs.

    An enclosing level then differentiates the operators or raises. Otherwise its result would silently be 0.
    """
    with with_outer_forward_mode():
        yield dict(zip(ctx.names, map(primal_of, ctx.saved_tensors), strict=True))


class _Node(Derivative):
    """Attaches derivatives to the results of an operator that has already run."""

    @classmethod
    def attach(cls, seen: Tensors, options: Options, tensors: Tensors, results: Tensors) -> Sequence[Tensor]:
        """`seen` are the inputs that autograd tracks, and `tensors` all that the derivatives need."""
        return cls.apply(*seen.values(), (tuple(seen), options, tensors, results))

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.inputs, ctx.options, tensors, results = arguments[-1]
        saved = {name: t.detach() if name in _REUSED else t for name, t in tensors.items()}
        # The JVP saves its own results, so that its backward need not compute them again.
        saved |= {name: results[name] for name in OUTPUT_TANGENTS if name in results}
        ctx.names, ctx.results = tuple(saved), tuple(results)
        ctx.save_for_backward(*saved.values())
        ctx.save_for_forward(*saved.values())
        ctx.set_materialize_grads(False)
        return tuple(results.values())


def _saved(ctx: Any) -> tuple[Tensors, Names]:
    """A node's tensors, and the inputs that need gradients."""
    return dict(zip(ctx.names, ctx.saved_tensors, strict=True)), tuple(
        compress(ctx.inputs, ctx.needs_input_grad)
    )


def _in_order(ctx: Any, gradients: Tensors) -> Optionals:
    """What `backward` returns: a gradient or None for each argument of `apply`."""
    needs = zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    return *(gradients.get(name) if needed else None for name, needed in needs), None


def _primals(ctx: Any) -> list[str]:
    """The inputs whose gradients are a node's results."""
    return [GRADIENTS[name] for name in ctx.results]


class RegardGradients(_Node):
    """The node of `backward`. Its results are linear in dout and dlse."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        tensors, needed = _saved(ctx)
        inputs = [name for name in needed if name in INPUTS]
        found = _second(ctx.options, tensors | tangents_in(_primals(ctx), cotangents), inputs)
        return _in_order(ctx, found | {"dout": found["tout"], "dlse": found["tlse"]})

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        moved, given = tangents_in(ctx.inputs, tangents), _given(ctx.inputs, tangents)
        flowing = {name: given[name] for name in COTANGENTS if name in given}
        with saved_for_jvp(ctx) as tensors:
            terms = [_second(ctx.options, tensors | moved, _primals(ctx))] if moved else []
            if flowing:
                terms.append(
                    _gradients("backward", ctx.options, forward_call(tensors) | flowing, _primals(ctx))
                )
            return tuple(sum((term[name] for term in terms[1:]), terms[0][name]) for name in _primals(ctx))


class RegardTangents(_Node):
    """The node of the JVP. Its results are linear in the tangents."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        tensors, needed = _saved(ctx)
        tensors |= _given(COTANGENTS, cotangents)
        moved = [TANGENTS[name] for name in needed if name in TANGENTS]
        first = _gradients("backward", ctx.options, forward_call(tensors, *COTANGENTS), moved)
        second = _gradients("second", ctx.options, tensors, [name for name in needed if name in INPUTS])
        return _in_order(ctx, second | {TANGENT_OF[name]: first[name] for name in first})

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        given = _given(ctx.inputs, tangents)
        if any(name in INPUTS for name in given):
            raise NotImplementedError(FORWARD_OVER_FORWARD)
        with saved_for_jvp(ctx) as tensors:
            return tuple(tangents_of_outputs(ctx.options, forward_call(tensors) | given).values())


class _ThirdOrder(Derivative):
    """Links the second pass to its inputs other than the tangents. It raises if autograd reaches it.

    As a node of its own, it is not reached by a derivative that involves the tangents alone, as in `hvp`.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Any:
        return (inputs[0].new_zeros(()),)

    @staticmethod
    def backward(ctx: Any, *derivatives: Any) -> NoReturn:
        raise NotImplementedError("attention has no third derivative")

    jvp = backward


class RegardSecond(_Node):
    """The node of the second pass. That is a symmetric linear map of the tangents, so its own transpose."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        tensors, needed = _saved(ctx)
        moved = [TANGENTS[name] for name in needed if name in TANGENTS]
        call = forward_call(tensors, *COTANGENTS) | tangents_in(_primals(ctx), cotangents)
        found = _second(ctx.options, call, moved) if moved else {}
        return _in_order(
            ctx, {TANGENT_OF[name]: found[name] for name in moved} | {"third": tensors["q"].new_zeros(())}
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with saved_for_jvp(ctx) as tensors:
            found = _second(
                ctx.options, forward_call(tensors, *COTANGENTS) | _given(ctx.inputs, tangents), _primals(ctx)
            )
        return tuple(found[name] for name in _primals(ctx))


def attach_tangents(options: Options, tensors: Tensors, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Makes tout and tlse differentiable. `tensors` must include `out` and `stats`."""
    return RegardTangents.attach(
        _seen(tensors), options, tensors, dict(zip(OUTPUT_TANGENTS, results, strict=True))
    )


def _seen(tensors: Tensors) -> Tensors:
    """The tensors that autograd tracks: all but the reused results."""
    return {name: tensor for name, tensor in tensors.items() if name not in _REUSED}


def _attach(name: str, node: type[_Node], compute: Callable[[], Any], arguments: Sequence[Any]) -> Any:
    """The autograd kernel of the operator `name`."""
    options, tensors, names = OPERATORS[name].unflatten(arguments)
    seen, results = _seen(tensors), compute()
    if node is RegardSecond:
        (third,) = _ThirdOrder.apply(*(tensor for name, tensor in seen.items() if name not in TANGENTS))
        seen = {name: tensor for name, tensor in seen.items() if name in TANGENTS} | {"third": third}
    attached = node.attach(seen, options, tensors, dict(zip(names, results, strict=True)))
    return attached if OPERATORS[name].results else list(attached)


for _name, _node in {"backward": RegardGradients, "tangent": RegardTangents, "second": RegardSecond}.items():
    register_derivative(LIBRARY, _name, partial(_attach, _name, _node))
