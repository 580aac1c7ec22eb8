"""`jax.vmap`: one launch where the mapped axis can join the batch, or else a loop."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from regard._shapes import joined_axes
from regard.jax._operation import Arrays, Operation


def map_over(
    bind: Callable[[Operation, Arrays], Arrays], operation: Operation, arrays: Arrays, stacks: Arrays
) -> Arrays:
    """`stacks` holds the mapped arrays. In them and in every result, the mapped axis comes first."""
    shapes = {
        name: stacks[name].shape[1:] if name in stacks else array.shape for name, array in arrays.items()
    }
    axes = joined_axes(operation.options, shapes, stacks, operation.results)
    if axes is None:
        looped: Arrays = lax.map(lambda each: bind(operation, arrays | each), stacks)
        return looped

    sizes = len(next(iter(stacks.values()))), shapes["q"][axes["q"]]
    joined = {
        name: _join(stacks[name] if name in stacks else lax.broadcast(array, sizes[:1]), axes[name])
        for name, array in arrays.items()
        if name in axes
    }
    return {
        name: _split(result, axes[name], sizes) for name, result in bind(operation, arrays | joined).items()
    }


def _join(stack: Array, axis: int) -> Array:
    return lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)


def _split(result: Array, axis: int, sizes: tuple[int, int]) -> Array:
    return jnp.moveaxis(result.reshape(*result.shape[:axis], *sizes, *result.shape[axis + 1 :]), axis, 0)
