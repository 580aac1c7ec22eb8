"""The JAX primitive. It lowers to a launch on one device, or to a call for XLA to partition over several."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from regard._arguments import require_derivative
from regard.jax._launch import CAPTURABLE_TARGET, PLATFORMS, TARGET, launch
from regard.jax._operation import Arrays, Operation
from regard.jax._partitioner import partitionable_call
from regard.jax._vmap import map_over

primitive = Primitive("regard")
primitive.multiple_results = True


def bind(operation: Operation, arrays: Arrays) -> Arrays:
    results = primitive.bind(*arrays.values(), operation=operation, names=tuple(arrays))
    return dict(zip(operation.results, results, strict=True))


def _result_types(*types: Any, operation: Operation, names: Sequence[str]) -> list[Any]:
    return operation.result_types(dict(zip(names, types, strict=True)))


def _map(
    values: Sequence[Array], axes: Sequence[int | None], *, operation: Operation, names: Sequence[str]
) -> tuple[list[Array], list[int]]:
    arrays = dict(zip(names, values, strict=True))
    stacks = {
        name: jnp.moveaxis(arrays[name], axis, 0)
        for name, axis in zip(names, axes, strict=True)
        if axis is not None
    }
    results = map_over(bind, operation, arrays, stacks)
    return [results[name] for name in operation.results], [0] * len(results)


def _lower(
    platform: str, context: mlir.LoweringRuleContext, *values: Any, operation: Operation, names: Sequence[str]
) -> Any:
    require_derivative(operation.kind, operation.options, names)
    module = context.module_context
    if isinstance(module.axis_context, mlir.ShardingContext) and module.axis_context.num_devices > 1:
        return partitionable_call(platform, operation, names, context, values)
    target = TARGET if module.lowering_parameters.for_export else CAPTURABLE_TARGET

    def run(*arrays: Array) -> list[Array]:
        return list(launch(target, platform, operation, dict(zip(names, arrays, strict=True))).values())

    return mlir.lower_fun(run)(context, *values)


primitive.def_abstract_eval(_result_types)
primitive.def_impl(partial(xla.apply_primitive, primitive))
batching.primitive_batchers[primitive] = _map
for _platform in PLATFORMS:
    mlir.register_lowering(primitive, partial(_lower, _platform), platform=_platform)
