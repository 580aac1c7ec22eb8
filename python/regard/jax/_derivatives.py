"""First and second derivatives, as rules of the primitive.

"tangent" is linear in the inputs' tangents, and "backward" is its transpose. "second" is the whole tangent of
"backward", and its own transpose. So nothing flows through the results that they reuse.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from regard._arguments import (
    COTANGENTS,
    FORWARD_OVER_FORWARD,
    GRADIENT_OF,
    GRADIENTS,
    INPUTS,
    OUTPUT_TANGENTS,
    TANGENT_OF,
    TANGENTS,
    forward_call,
)
from regard.jax._operation import Arrays, Operation
from regard.jax._primitive import bind, primitive


def _run(operation: Operation, kind: str, arrays: Arrays, results: Iterable[str]) -> Arrays:
    changed = operation._replace(kind=kind, results=tuple(results))
    if kind != "tangent" and "dout" not in arrays:
        arrays = arrays | {"dout": jnp.zeros_like(arrays["out"])}
    return bind(changed, arrays) if changed.results else {}


def _nonzero(names: Iterable[str], values: Sequence[Any]) -> Arrays:
    return {name: value for name, value in zip(names, values, strict=True) if type(value) is not ad.Zero}


def _tangents_in(moving: Arrays) -> Arrays:
    """Those of the problem's inputs, under their own names."""
    for name in moving.keys() & set(INPUTS) - TANGENT_OF.keys():
        if jnp.issubdtype(moving[name].dtype, jnp.floating):
            raise NotImplementedError(f"attention has no gradient for {name}; stop it, or learn a bias")
    return {TANGENT_OF[name]: value for name, value in moving.items() if name in TANGENT_OF}


def _tangent(operation: Operation, arrays: Arrays, tangents: Arrays) -> Arrays:
    return _run(operation, "tangent", forward_call(arrays) | tangents, OUTPUT_TANGENTS) if tangents else {}


def _second(operation: Operation, arrays: Arrays, tangents: Arrays, results: Iterable[str]) -> Arrays:
    if not tangents:
        return {}
    call = forward_call(arrays, *COTANGENTS) | tangents | _tangent(operation, arrays, tangents)
    return _run(operation, "second", call, results)


def _sum(first: Arrays, second: Arrays) -> Arrays:
    return first | {name: first[name] + value if name in first else value for name, value in second.items()}


def _among(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


# Each of these gives an operation's results, and those of their tangents that are not 0.


def _move_forward(operation: Operation, arrays: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    tangents = _tangents_in(moving)
    for name in arrays.keys() & {"page_table", "draft_mask"}:
        raise ValueError(f"{name} is given under differentiation, but it is for forward only")
    for name in "qk":
        if arrays[name].dtype == jnp.float8_e4m3fn:
            raise ValueError(f"{name} is float8_e4m3fn under differentiation, but that is for forward only")
    if precision := operation.options["precision"]:
        raise ValueError(f"precision is {precision!r} under differentiation, but that is for forward only")
    results = bind(operation._replace(results=tuple(dict.fromkeys((*operation.results, "stats")))), arrays)
    moved = _tangent(operation, forward_call(arrays | results), tangents)
    return results, {name.removeprefix("t"): value for name, value in moved.items()}


def _move_backward(operation: Operation, arrays: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    moved = _second(operation, arrays, _tangents_in(moving), operation.results)
    if flowing := _among(moving, COTANGENTS):
        moved = _sum(moved, _run(operation, "backward", forward_call(arrays) | flowing, operation.results))
    return bind(operation, arrays), moved


def _move_tangent(operation: Operation, arrays: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    results = bind(operation, arrays)
    moved = _tangent(operation, arrays, _among(moving, TANGENTS))
    if directions := _tangents_in(moving):
        fixed = arrays | results
        bent = _curvature.bind(
            *directions.values(),
            *fixed.values(),
            operation=operation,
            directions=tuple(directions),
            names=tuple(fixed),
        )
        moved = _sum(moved, dict(zip(OUTPUT_TANGENTS, bent, strict=True)))
    return results, moved


def _move_second(operation: Operation, arrays: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    if _tangents_in(moving) or _among(moving, COTANGENTS):
        raise NotImplementedError("attention has no third derivative")
    return bind(operation, arrays), _second(operation, arrays, _among(moving, TANGENTS), operation.results)


_MOVES: dict[str, Callable[[Operation, Arrays, Arrays], tuple[Arrays, Arrays]]] = {
    "forward": _move_forward,
    "backward": _move_backward,
    "tangent": _move_tangent,
    "second": _move_second,
}


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, names: Sequence[str]
) -> tuple[list[Any], list[Any]]:
    arrays = dict(zip(names, primals, strict=True))
    results, moved = _MOVES[operation.kind](operation, arrays, _nonzero(names, tangents))
    return [results[name] for name in operation.results], [
        moved[name] if name in moved else ad.Zero(jax.typeof(results[name]).to_tangent_aval())
        for name in operation.results
    ]


def _gradient_names(tangents: Iterable[str]) -> dict[str, str]:
    return {name: GRADIENT_OF[TANGENTS[name]] for name in tangents if name in TANGENTS}


def _transpose(
    cotangents: Sequence[Any], *values: Any, operation: Operation, names: Sequence[str]
) -> list[Any]:
    known = {name: v for name, v in zip(names, values, strict=True) if not ad.is_undefined_primal(v)}
    wanted = _gradient_names(name for name in names if name not in known)
    if operation.kind == "tangent":
        flowing = _nonzero(COTANGENTS, cotangents)
        found = _run(operation, "backward", forward_call(known) | flowing, wanted.values()) if flowing else {}
    else:
        tangents = _tangents_in(_nonzero(map(GRADIENTS.__getitem__, operation.results), cotangents))
        if operation.kind == "backward":
            found, wanted = (
                _tangent(operation, known, tangents),
                dict(zip(COTANGENTS, OUTPUT_TANGENTS, strict=True)),
            )
        else:
            found = _second(operation, known, tangents, wanted.values())
    return [None if name in known else found.get(wanted.get(name, "")) for name in names]


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose


# How the outputs' tangents change as the inputs move in other directions. No kernel computes that, but
# reverse mode needs only its transpose.
_curvature = Primitive("regard_curvature")
_curvature.multiple_results = True


def _transpose_curvature(
    cotangents: Sequence[Any],
    *values: Any,
    operation: Operation,
    directions: Sequence[str],
    names: Sequence[str],
) -> list[Any]:
    arrays, flowing = (
        dict(zip(names, values[len(directions) :], strict=True)),
        _nonzero(COTANGENTS, cotangents),
    )
    linear = [name for name, value in zip(directions, values, strict=False) if ad.is_undefined_primal(value)]
    wanted = _gradient_names(linear)
    found = _run(operation, "second", arrays | flowing, wanted.values()) if flowing else {}
    return [*(found.get(wanted.get(name, "")) for name in directions), *[None] * len(names)]


def _refuse_curvature(*_: Any, **parameters: Any) -> NoReturn:
    raise NotImplementedError(FORWARD_OVER_FORWARD)


_curvature.def_abstract_eval(lambda *types, **_: list(types[-len(OUTPUT_TANGENTS) :]))
_curvature.def_impl(_refuse_curvature)
mlir.register_lowering(_curvature, _refuse_curvature)
ad.primitive_jvps[_curvature] = batching.primitive_batchers[_curvature] = _refuse_curvature
ad.primitive_transposes[_curvature] = _transpose_curvature
