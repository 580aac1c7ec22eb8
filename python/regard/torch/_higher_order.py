"""The derivatives of the operators that are derivatives themselves.

The second pass is the whole tangent of backward, and the whole gradient of the tangent. So nothing flows
through the results that it reuses: out, stats, tout and tlse.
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
    """Those of the problem's inputs, under their own names."""
    given = _given(names, tangents)
    return {_renamed(TANGENT_OF, name, "derivative"): given[name] for name in given if name in INPUTS}


def tangents_of_outputs(options: Options, tensors: Tensors) -> Tensors:
    results = dispatch("tangent", options, forward_call(tensors, *TANGENTS), OUTPUT_TANGENTS)
    return dict(zip(OUTPUT_TANGENTS, results, strict=True))


def _gradients(operation: str, options: Options, tensors: Tensors, inputs: Iterable[str]) -> Tensors:
    """By the names of those inputs."""
    wanted = {name: _renamed(GRADIENT_OF, name, "gradient") for name in inputs}
    if not wanted:
        return {}
    if "dout" not in tensors:
        tensors = tensors | {"dout": torch.zeros_like(tensors["out"])}
    return dict(zip(wanted, dispatch(operation, options, tensors, tuple(wanted.values())), strict=True))


def _second(options: Options, tensors: Tensors, inputs: Iterable[str]) -> Tensors:
    """The second pass for the tangents among `tensors`, with tout and tlse beside its results."""
    followed = tangents_of_outputs(options, tensors)
    return followed | _gradients("second", options, tensors | followed, inputs)


@contextmanager
def saved_for_jvp(ctx: Any) -> Iterator[Tensors]:
    """Inside, an enclosing forward mode still sees the operators, and can refuse what would be a silent 0."""
    with with_outer_forward_mode():
        yield dict(zip(ctx.names, map(primal_of, ctx.saved_tensors), strict=True))


class _Node(Derivative):
    """Its operator has run. The inputs that autograd is to see come first, and then the whole call."""

    @classmethod
    def attach(cls, seen: Tensors, options: Options, tensors: Tensors, results: Tensors) -> Sequence[Tensor]:
        return cls.apply(*seen.values(), (tuple(seen), options, tensors, results))

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.inputs, ctx.options, tensors, results = arguments[-1]
        # Its own tout and tlse spare a tangent's backward from making them again.
        saved = {name: t.detach() if name in _REUSED else t for name, t in tensors.items()}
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
    needs = zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    return *(gradients.get(name) if needed else None for name, needed in needs), None


def _primals(ctx: Any) -> list[str]:
    """The inputs whose gradients are a node's results."""
    return [GRADIENTS[name] for name in ctx.results]


class RegardGradients(_Node):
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
    """Stands between the second pass and its inputs, and so fails only where their derivative is wanted."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Any:
        return (inputs[0].new_zeros(()),)

    @staticmethod
    def backward(ctx: Any, *derivatives: Any) -> NoReturn:
        raise NotImplementedError("attention has no third derivative")

    jvp = backward


class RegardSecond(_Node):
    """It is linear in the tangents, and its own transpose."""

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
    """Gives tout and tlse their history. `tensors` has forward's results too."""
    return RegardTangents.attach(
        _seen(tensors), options, tensors, dict(zip(OUTPUT_TANGENTS, results, strict=True))
    )


def _seen(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name not in _REUSED}


def _attach(name: str, node: type[_Node], compute: Callable[[], Any], arguments: Sequence[Any]) -> Any:
    options, tensors, names = OPERATORS[name].unflatten(arguments)
    seen, results = _seen(tensors), compute()
    if node is RegardSecond:
        (third,) = _ThirdOrder.apply(*(tensor for name, tensor in seen.items() if name not in TANGENTS))
        seen = {name: tensor for name, tensor in seen.items() if name in TANGENTS} | {"third": third}
    attached = node.attach(seen, options, tensors, dict(zip(names, results, strict=True)))
    return attached if OPERATORS[name].results else list(attached)


for _name, _node in {"backward": RegardGradients, "tangent": RegardTangents, "second": RegardSecond}.items():
    register_derivative(LIBRARY, _name, partial(_attach, _name, _node))
