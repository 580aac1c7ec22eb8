"""What every layer of the binding passes down.

From the outside in, the layers are `_derivatives`, `_primitive` with `_vmap`, `_partitioner` with
`_sharding`, and `_launch`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from regard._options import Options
from regard._tensors import GRADIENTS, Spec, dense_strides, lse_axes, result_spec

Arrays = dict[str, Array]
Shaped = Mapping[str, Any]
"""Arrays, or anything else with their `shape` and `dtype`."""

BATCH, HEAD, KV_HEAD, OTHER = "b", "h", "g", "."


class Operation(NamedTuple):
    """Backward where the arrays have `dout`, and otherwise forward."""

    options: Options
    results: tuple[str, ...]

    def specs(self, arrays: Shaped) -> tuple[dict[str, Spec], dict[str, Spec]]:
        """Those of the inputs, and those of the results."""
        inputs = {name: _spec(name, array) for name, array in arrays.items()}
        return inputs, {name: result_spec(name, self.options.layout, inputs) for name in self.results}

    def result_types(self, arrays: Shaped) -> list[Any]:
        """They carry sharding too: a gradient has its input's, and the outputs follow q."""
        types = {name: jax.typeof(a) if isinstance(a, Array) else a for name, a in arrays.items()}
        q, layout = types["q"], self.options.layout
        placement = dict(zip(layout, q.sharding.spec, strict=False))

        def result_type(name: str, spec: Spec) -> Any:
            if name in GRADIENTS:
                return types[GRADIENTS[name]].update(weak_type=False)
            axes = layout[:-1] if name == "out" else lse_axes(layout)
            sharding = q.sharding.update(spec=PartitionSpec(*map(placement.get, axes)))
            dtype = jnp.dtype("uint32" if name == "stats" else spec.dtype)
            return q.update(shape=spec.shape, dtype=dtype, weak_type=False, sharding=sharding)

        return [result_type(name, spec) for name, spec in self.specs(types)[1].items()]

    def axes(self, arrays: Shaped) -> dict[str, str]:
        """A letter for each axis of each input and result. An axis that is broadcast is `OTHER`."""
        layout, q = self.options.layout, arrays["q"]
        sizes = dict(zip(layout, q.shape, strict=True))
        inputs, results = self.specs(arrays)
        axes = {}
        for name, spec in (inputs | results).items():
            roles = zip(
                _roles(name, len(spec.shape), layout, "page_table" in arrays), spec.shape, strict=True
            )
            axes[name] = "".join(
                role if role == KV_HEAD or (role in (BATCH, HEAD) and size == sizes.get(role)) else OTHER
                for role, size in roles
            )
        return axes


def _spec(name: str, array: Any) -> Spec:
    if name == "rng_state":  # four 32-bit words, since JAX by default has no int64
        return Spec("int64", (2,), (1,))
    if name == "stats":  # JAX holds its bits, so that `debug_infs` does not look into them
        return Spec("float32", array.shape, dense_strides(array.shape))
    return Spec(array.dtype.name, array.shape, dense_strides(array.shape))


def _roles(name: str, rank: int, layout: str, paged: bool) -> str:
    match GRADIENTS.get(name, name):
        case "q" | "out" | "dout":
            return layout
        case "k" | "v":
            return "..g." if paged else layout.replace(HEAD, KV_HEAD)
        case "lse" | "dlse" | "stats":
            return lse_axes(layout).ljust(rank, OTHER)
        case "mask" | "bias":
            return "bh.."[4 - rank :]
        case "alibi_slopes" | "sinks":
            return "bh"[2 - rank :]
        case "rng_state" | "cu_seqlens_q" | "cu_seqlens_kv":
            return OTHER
        case _:  # lengths, segments and the page table
            return BATCH.ljust(rank, OTHER)
