"""StableHLO operations for the per-device programs of `_sharding`.

The collectives of `jax.lax` need a mesh, and XLA's partitioner gives its callback none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

_primitive = Primitive("regard_emit")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, lower, types: types)
mlir.register_lowering(_primitive, lambda context, *values, lower, types: lower(context, *values))


def emit(lower: Callable[..., Any], types: Sequence[Any], *arrays: Array) -> list[Array]:
    """Adds the operations that `lower` writes to the traced program. Their results have these `types`."""
    return list(_primitive.bind(*arrays, lower=lower, types=tuple(types)))


def partition_id() -> Array:
    return emit(lambda _: [stablehlo.partition_id()], [jax.core.ShapedArray((), jnp.uint32)])[0]


def all_reduce(array: Array, groups: np.ndarray[Any, Any]) -> Array:
    """The sum in float32 over the devices of each row of `groups`."""

    def lower(_: Any, value: Any) -> Any:
        reduction = stablehlo.AllReduceOp(
            [value.type],
            [value],
            ir.DenseIntElementsAttr.get(np.ascontiguousarray(groups, np.int64).data),
            channel_handle=stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE),
            use_global_device_ids=True,
        )
        scalar = ir.RankedTensorType.get([], ir.F32Type.get())
        body = reduction.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(body):
            stablehlo.return_([stablehlo.add(*body.arguments)])
        return reduction.results

    wide = array.astype(jnp.float32)
    return emit(lower, [jax.typeof(wide)], wide)[0].astype(array.dtype)
