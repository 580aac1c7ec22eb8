"""First and second derivatives, as the primitive's JVP and transpose rules.

The primitive runs one of the C ABI's four operations. "tangent" is the JVP of "forward", and "backward" is
the transpose of "tangent". "second" is the JVP of "backward" by the problem's inputs, and is its own
transpose.

These operations reuse earlier results: `out`, `stats`, `tout` and `tlse`. Their derivatives already account
for how those depend on the inputs, so the rules ignore the tangents of those four.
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
    """Binds an operation of another kind with the same options. The library needs `dout` even if it is 0."""
    changed = operation._replace(kind=kind, results=tuple(results))
    if kind != "tangent" and "dout" not in arrays:
        arrays = arrays | {"dout": jnp.zeros_like(arrays["out"])}
    return bind(changed, arrays) if changed.results else {}


def _nonzero(names: Iterable[str], values: Sequence[Any]) -> Arrays:
    return {name: value for name, value in zip(names, values, strict=True) if type(value) is not ad.Zero}


def _tangents_in(incoming: Arrays) -> Arrays:
    """Picks the tangents of the problem's inputs, and renames them as the C ABI does: q's becomes tq."""
    for name in incoming.keys() & set(INPUTS) - TANGENT_OF.keys():
        if jnp.issubdtype(incoming[name].dtype, jnp.floating):
            raise NotImplementedError(f"attention has no gradient for {name}; use jax.lax.stop_gradient")
    return {TANGENT_OF[name]: value for name, value in incoming.items() if name in TANGENT_OF}


def _tangent(operation: Operation, arrays: Arrays, tangents: Arrays) -> Arrays:
    return _run(operation, "tangent", forward_call(arrays) | tangents, OUTPUT_TANGENTS) if tangents else {}


def _second(operation: Operation, arrays: Arrays, tangents: Arrays, results: Iterable[str]) -> Arrays:
    """Runs "second", after the "tangent" whose results it reads."""
    if not tangents:
        return {}
    call = forward_call(arrays, *COTANGENTS) | tangents | _tangent(operation, arrays, tangents)
    return _run(operation, "second", call, results)


def _sum(first: Arrays, second: Arrays) -> Arrays:
    return first | {name: first[name] + value if name in first else value for name, value in second.items()}


def _among(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


# The JVP rule of each operation. `incoming` holds the nonzero tangents of its arrays, under the arrays'
# names. A rule returns the operation's results and their nonzero tangents.


def _jvp_of_forward(operation: Operation, arrays: Arrays, incoming: Arrays) -> tuple[Arrays, Arrays]:
    tangents = _tangents_in(incoming)
    for name in arrays.keys() & {"page_table", "draft_mask"}:
        raise ValueError(f"{name} is given under differentiation, but it is for forward only")
    for name in "qk":
        if arrays[name].dtype == jnp.float8_e4m3fn:
            raise ValueError(f"{name} is float8_e4m3fn under differentiation, but that is for forward only")
    if precision := operation.options["precision"]:
        raise ValueError(f"precision is {precision!r} under differentiation, but that is for forward only")
    results = bind(operation._replace(results=tuple(dict.fromkeys((*operation.results, "stats")))), arrays)
    outgoing = _tangent(operation, forward_call(arrays | results), tangents)
    return results, {name.removeprefix("t"): value for name, value in outgoing.items()}


def _jvp_of_backward(operation: Operation, arrays: Arrays, incoming: Arrays) -> tuple[Arrays, Arrays]:
    outgoing = _second(operation, arrays, _tangents_in(incoming), operation.results)
    if seeds := _among(incoming, COTANGENTS):
        outgoing = _sum(
            outgoing, _run(operation, "backward", forward_call(arrays) | seeds, operation.results)
        )
    return bind(operation, arrays), outgoing


def _jvp_of_tangent(operation: Operation, arrays: Arrays, incoming: Arrays) -> tuple[Arrays, Arrays]:
    results = bind(operation, arrays)
    outgoing = _tangent(operation, arrays, _among(incoming, TANGENTS))
    if directions := _tangents_in(incoming):
        fixed = arrays | results
        curvature = _curvature.bind(
            *directions.values(),
            *fixed.values(),
            operation=operation,
            directions=tuple(directions),
            names=tuple(fixed),
        )
        outgoing = _sum(outgoing, dict(zip(OUTPUT_TANGENTS, curvature, strict=True)))
    return results, outgoing


def _jvp_of_second(operation: Operation, arrays: Arrays, incoming: Arrays) -> tuple[Arrays, Arrays]:
    if _tangents_in(incoming) or _among(incoming, COTANGENTS):
        raise NotImplementedError("attention has no third derivative")
    return bind(operation, arrays), _second(operation, arrays, _among(incoming, TANGENTS), operation.results)


_JVP_RULES: dict[str, Callable[[Operation, Arrays, Arrays], tuple[Arrays, Arrays]]] = {
    "forward": _jvp_of_forward,
    "backward": _jvp_of_backward,
    "tangent": _jvp_of_tangent,
    "second": _jvp_of_second,
}


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, names: Sequence[str]
) -> tuple[list[Any], list[Any]]:
    arrays = dict(zip(names, primals, strict=True))
    results, outgoing = _JVP_RULES[operation.kind](operation, arrays, _nonzero(names, tangents))
    return [results[name] for name in operation.results], [
        outgoing[name] if name in outgoing else ad.Zero(jax.typeof(results[name]).to_tangent_aval())
        for name in operation.results
    ]


def _gradient_names(tangents: Iterable[str]) -> dict[str, str]:
    """Maps each input's tangent to its gradient, such as tq to dq."""
    return {name: GRADIENT_OF[TANGENTS[name]] for name in tangents if name in TANGENTS}


def _transpose(
    cotangents: Sequence[Any], *values: Any, operation: Operation, names: Sequence[str]
) -> list[Any]:
    """Transposes "tangent" and "second" by the inputs' tangents, and "backward" by dout and dlse."""
    known = {name: v for name, v in zip(names, values, strict=True) if not ad.is_undefined_primal(v)}
    wanted = _gradient_names(name for name in names if name not in known)
    if operation.kind == "tangent":
        seeds = _nonzero(COTANGENTS, cotangents)
        found = _run(operation, "backward", forward_call(known) | seeds, wanted.values()) if seeds else {}
    else:
        tangents = _tangents_in(_nonzero(map(GRADIENTS.__getitem__, operation.results), cotangents))
        if operation.kind == "backward":
            found = _tangent(operation, known, tangents)
            wanted = dict(zip(COTANGENTS, OUTPUT_TANGENTS, strict=True))
        else:
            found = _second(operation, known, tangents, wanted.values())
    return [None if name in known else found.get(wanted.get(name, "")) for name in names]


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose


# The JVP of "tangent" by the problem's inputs. No kernel computes it, so running this primitive raises. It
# exists for reverse mode over forward mode, which needs only its transpose: "second".
_curvature = Primitive("regard_curvature")
_curvature.multiple_results = True


def _transpose_curvature(
    cotangents: Sequence[Any],
    *values: Any,
    operation: Operation,
    directions: Sequence[str],
    names: Sequence[str],
) -> list[Any]:
    arrays = dict(zip(names, values[len(directions) :], strict=True))
    seeds = _nonzero(COTANGENTS, cotangents)
    linear = [name for name, value in zip(directions, values, strict=False) if ad.is_undefined_primal(value)]
    wanted = _gradient_names(linear)
    found = _run(operation, "second", arrays | seeds, wanted.values()) if seeds else {}
    return [*(found.get(wanted.get(name, "")) for name in directions), *[None] * len(names)]


def _refuse_curvature(*_: Any, **parameters: Any) -> NoReturn:
    raise NotImplementedError(FORWARD_OVER_FORWARD)


_curvature.def_abstract_eval(lambda *types, **_: list(types[-len(OUTPUT_TANGENTS) :]))
_curvature.def_impl(_refuse_curvature)
mlir.register_lowering(_curvature, _refuse_curvature)
ad.primitive_jvps[_curvature] = batching.primitive_batchers[_curvature] = _refuse_curvature
ad.primitive_transposes[_curvature] = _transpose_curvature
