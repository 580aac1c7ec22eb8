"""`Operation`, the static description of a call that every layer of the binding passes down.

From the outside in, the layers are `_primitive` with `_derivatives` and `_vmap`, `_partitioner` with
`_sharding`, and `_launch`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from regard._arguments import ARGUMENTS, DEFAULTS, GRADIENTS, Options, saturated
from regard._shapes import Spec, axes_of, dense_strides, result_spec

Arrays = dict[str, Array]
Shaped = Mapping[str, Any]
"""Arrays, or anything else with their `shape` and `dtype`."""

BATCH, HEAD, KV_HEAD, OTHER = "b", "h", "g", "."

_PLAIN: dict[str, Callable[[Any], Any]] = {
    "flag": bool,
    "real": float,
    "integer": saturated,
    "origin": tuple,
}


class Operation(NamedTuple):
    """A call without its arrays. It is a static argument of `jit`, and can be written as JSON."""

    kind: str
    """The C ABI's operation, such as "forward"."""
    settings: tuple[tuple[str, Any], ...]
    """The options that differ from their defaults, as Python's own types."""
    results: tuple[str, ...]

    @classmethod
    def of(cls, kind: str, options: Options, results: Iterable[str]) -> Self:
        given = {name: value for name, value in options.items() if value != DEFAULTS[name]}
        settings = ((name, _PLAIN.get(ARGUMENTS[name].kind, str)(value)) for name, value in given.items())
        return cls(kind, tuple(settings), tuple(results))

    @property
    def options(self) -> Options:
        return DEFAULTS | dict(self.settings)

    def with_options(self, **changes: Any) -> Self:
        return self.of(self.kind, self.options | changes, self.results)

    def result_types(self, types: Shaped) -> list[Any]:
        """The results' abstract values. A gradient has its input's sharding, and the outputs follow q's."""
        q, layout = types["q"], self.options["layout"]
        placement = dict(zip(axes_of("q", layout), q.sharding.spec, strict=True))

        def result_type(name: str) -> Any:
            if name in GRADIENTS:
                return types[GRADIENTS[name]].update(weak_type=False)
            spec = result_spec(name, layout, specs(types))
            sharding = q.sharding.update(spec=PartitionSpec(*map(placement.get, axes_of(name, layout))))
            dtype = jnp.dtype("uint32" if name == "stats" else spec.dtype)
            return q.update(shape=spec.shape, dtype=dtype, weak_type=False, sharding=sharding)

        return list(map(result_type, self.results))

    def split_axes(self, arrays: Shaped) -> dict[str, str]:
        """For each array, a letter for each axis: `BATCH`, `HEAD` or `KV_HEAD` if devices can split it.

        Any other axis, and any that is broadcast, gets `OTHER`.
        """
        layout, paged = self.options["layout"], "page_table" in arrays
        axes = {
            name: list(zip(axes_of(name, layout, array.ndim, paged), array.shape, strict=True))
            for name, array in arrays.items()
        }
        whole = {axis for axis in axes["q"] + axes["k"] if axis[0] in (BATCH, HEAD, KV_HEAD)}
        return {name: "".join(axis[0] if axis in whole else OTHER for axis in axes[name]) for name in axes}


def specs(arrays: Shaped, device: tuple[str, int] = ("cpu", 0)) -> dict[str, Spec]:
    """Describes the arrays to the library.

    Two of them are uint32 on JAX's side: `rng_state`, since JAX has no int64 by default, and `stats`, so that
    `debug_infs` and `debug_nans` do not inspect it.
    """

    def spec(name: str, array: Any) -> Spec:
        shape = (2,) if name == "rng_state" else array.shape
        dtype = {"rng_state": "int64", "stats": "float32"}.get(name, array.dtype.name)
        return Spec(dtype, shape, dense_strides(shape), device)

    return {name: spec(name, array) for name, array in arrays.items()}
