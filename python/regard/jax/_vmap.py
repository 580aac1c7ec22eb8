"""`jax.vmap`: one launch where the mapped axis can join the batch, or else a loop."""

from collections.abc import Callable, Mapping, Set

import jax
import jax.numpy as jnp
from jax import Array, lax

from regard._tensors import GRADIENTS
from regard.jax._operation import BATCH, Arrays, Operation


def map_over(
    bind: Callable[[Operation, Arrays], Arrays], operation: Operation, mapped: Set[str], arrays: Arrays
) -> Arrays:
    """The mapped axis is first, in the arrays named in `mapped` and in every result."""
    count = len(arrays[next(iter(mapped))])
    one = {
        name: jax.ShapeDtypeStruct(array.shape[name in mapped :], array.dtype)
        for name, array in arrays.items()
    }
    axes = operation.axes(one)
    distinct = mapped | {GRADIENTS[name] for name in operation.results if name in GRADIENTS}
    # Dropout's mask depends on the batch entry, and packed tokens have no batch axis.
    if operation.options.dropout_p or any(BATCH not in axes[name] for name in ("q", *distinct)):
        stacks = {name: arrays[name] for name in mapped}
        looped: Arrays = lax.map(lambda each: bind(operation, arrays | each), stacks)
        return looped

    batch = one["q"].shape[axes["q"].index(BATCH)]
    joined = {
        name: _join(array if name in mapped else lax.broadcast(array, (count,)), axes[name])
        for name, array in arrays.items()
        if name in distinct or _needs_own_entries(name, axes, batch)
    }
    results = bind(operation, arrays | joined)
    return {name: _split(result, axes[name], count, batch) for name, result in results.items()}


def _needs_own_entries(name: str, axes: Mapping[str, str], batch: int) -> bool:
    """A mask or bias of one entry is broadcast by the kernels, so it is not copied."""
    return BATCH in axes[name] and not (batch == 1 and name in ("mask", "bias"))


def _join(stack: Array, roles: str) -> Array:
    axis = roles.index(BATCH)
    return lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)


def _split(result: Array, roles: str, count: int, batch: int) -> Array:
    axis = roles.index(BATCH)
    shape = (*result.shape[:axis], count, batch, *result.shape[axis + 1 :])
    return jnp.moveaxis(result.reshape(shape), axis, 0)
