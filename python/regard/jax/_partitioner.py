"""Tells XLA how to partition a call.

`custom_partitioning` would put the address of a Python object into the program, which then never hits the
compilation cache and cannot be exported. Here the call describes itself, and any process can partition it.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax._src.xla_bridge import register_plugin_callbacks  # no public name reaches the GPU plugins
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jaxlib.xla_client import HloSharding, register_custom_call_partitioner

from regard._native import version
from regard.jax._hlo import emit
from regard.jax._launch import TARGET
from regard.jax._operation import HEAD, KV_HEAD, OTHER, Operation, Shaped
from regard.jax._sharding import Shards


def partitionable_call(
    platform: str,
    operation: Operation,
    names: Sequence[str],
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
) -> Any:
    """A placeholder custom call, which XLA's partitioner replaces by what `_partition` returns."""
    # The workspace's size depends on the release, so the version must be in the compilation cache's key.
    description = json.dumps([version, platform, names, *operation])
    types = dict(zip((*names, *operation.results), (*context.avals_in, *context.avals_out), strict=True))
    rule = _sharding_rule(operation, types)
    return jax.ffi.ffi_lowering(
        TARGET,
        api_version=2,
        backend_config=description,
        skip_ffi_layout_processing=True,
        extra_attributes={"sdy.sharding_rule": rule},
    )(context, *values)


def _sharding_rule(operation: Operation, types: Shaped) -> Any:
    """Shardy's rule for the call. Sharding propagates between axes that map to the same factor.

    All batch axes share one factor. All head axes share another, whose size is the smallest of theirs.
    """
    axes, inputs = operation.split_axes(types), len(types) - len(operation.results)
    sizes: dict[object, int] = {}

    def factor(name: str, axis: int, role: str) -> Any:
        key = {OTHER: (name, axis), KV_HEAD: HEAD}.get(role, role)
        size = types[name].shape[axis]
        sizes[key] = min(size, sizes.get(key, size))
        return sdy.DimMappingAttr.get([list(sizes).index(key)])

    mappings = [
        sdy.TensorMappingAttr.get([factor(name, *axis) for axis in enumerate(axes[name])]) for name in types
    ]
    return sdy.OpShardingRuleAttr.get(
        list(sizes.values()), mappings[:inputs], mappings[inputs:], is_custom=True
    )


def _partition(
    shapes: Sequence[Any], shardings: list[HloSharding], shape: Any, sharding: HloSharding, config: bytes
) -> tuple[bytes, list[HloSharding], HloSharding]:
    """XLA's callback. Returns the per-device program, and the shardings of its inputs and its results."""
    count = len(shapes)
    shapes = [*shapes, *(shape.tuple_shapes() if shape.is_tuple() else [shape])]
    shardings = [*shardings, *(sharding.tuple_elements() if shape.is_tuple() else [sharding])]
    run: Callable[..., Sequence[Array]]
    if config.startswith(b"["):  # the JSON that `partitionable_call` wrote
        _, platform, names, kind, settings, results = json.loads(config)
        types = dict(zip(names + results, map(_type, shapes), strict=True))
        shards = Shards(platform, Operation.of(kind, dict(settings), results), types, shardings)
        run, shardings = shards.run, shards.shardings()
    else:  # a launch that was exported for one device, or inside `shard_map`
        run = partial(_launch_again, config.decode(), list(map(_type, shapes[count:])))
        shardings = [each if each.is_manual() else HloSharding.replicate() for each in shardings]

    parts = [_type(each.tile(whole)) for each, whole in zip(shardings, shapes[:count], strict=False)]
    with jax.set_mesh(None):
        module: Any = jax.jit(run, keep_unused=True).lower(*parts).compiler_ir()
    given = HloSharding.tuple_sharding(shape, shardings[count:]) if shape.is_tuple() else shardings[count]
    return mlir.module_to_bytecode(module), shardings[:count], given


def _type(shape: Any) -> Any:
    return jax.core.ShapedArray(shape.dimensions(), shape.numpy_dtype())


def _launch_again(attributes: str, types: Sequence[Any], *arrays: Array) -> Sequence[Array]:
    """Emits an exported custom call unchanged, from the text of its attributes."""

    def lower(context: mlir.LoweringRuleContext, *values: Any) -> Any:
        parsed: Any = ir.Attribute.parse(attributes)
        return jax.ffi.ffi_lowering(TARGET, backend_config={each.name: each.attr for each in parsed})(
            context, *values
        )

    return emit(lower, types, *arrays)


def _register(**plugin: Any) -> None:
    # The two lambdas are GSPMD's propagation hooks, and propagate nothing. Shardy uses `_sharding_rule`.
    register_custom_call_partitioner(
        TARGET, lambda sharding, *_: sharding, _partition, lambda *_: None, **plugin
    )


_register()
register_plugin_callbacks(_register)
