"""The one derivative that exists: reverse mode, first order."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from regard._arguments import GRADIENTS, INPUTS
from regard.jax._operation import Arrays, Operation
from regard.jax._primitive import bind

# Backward's inputs, and the gradients to compute as the keys of a dict, which JAX does not trace.
_Saved = tuple[Arrays, dict[str, None]]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(operation: Operation, arrays: Arrays) -> Arrays:
    return bind(operation, arrays)


def _forward(operation: Operation, primals: dict[str, CustomVJPPrimal]) -> tuple[Arrays, _Saved]:
    learned = {name for name, primal in primals.items() if primal.perturbed}
    for name in learned.difference(GRADIENTS.values()):
        if jnp.issubdtype(primals[name].value.dtype, jnp.floating):
            raise NotImplementedError(f"attention has no gradient for {name}; stop it, or learn a bias")
    for name in primals.keys() & {"page_table", "draft_mask"}:
        raise ValueError(f"{name} is given under differentiation, but it is for forward only")
    arrays = {name: primal.value for name, primal in primals.items()}
    results = bind(operation._replace(results=(*operation.results, "stats")), arrays)
    saved = arrays | {"out": results["out"], "stats": results.pop("stats")}
    return results, (saved, {gradient: None for gradient, name in GRADIENTS.items() if name in learned})


def _backward(operation: Operation, saved: _Saved, cotangents: dict[str, Any]) -> tuple[dict[str, Any]]:
    arrays, wanted = saved
    flowing = {f"d{name}": value for name, value in cotangents.items() if not isinstance(value, SymbolicZero)}
    inputs = arrays | {"dout": jnp.zeros_like(arrays["out"])} | flowing
    gradients = bind(operation._replace(kind="backward", results=tuple(wanted)), inputs) if wanted else {}
    return ({name: gradients.get(f"d{name}") for name in arrays if name in INPUTS},)


differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
