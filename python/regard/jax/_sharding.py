"""Batch entries and heads are independent, so each device computes its own and nothing is gathered."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, use_abstract_mesh

from regard.jax._launch import launch
from regard.jax._operation import BATCH, HEAD, KV_HEAD, OTHER, Arrays, Operation, Shaped

MeshAxes = tuple[str, ...]


def sharded(operation: Operation, arrays: Arrays) -> Arrays:
    axes = operation.axes(arrays)

    def partition(mesh: Mesh, arguments: tuple[Shaped], results: Shaped) -> tuple[Any, ...]:
        shards = _Shards(operation, axes, mesh, {**arguments[0], **results})
        return mesh, shards.run, shards.shardings(results), (shards.shardings(arguments[0]),)

    @custom_partitioning
    def attend(arrays: Arrays) -> Arrays:
        return launch(operation, arrays)

    rule = SdyShardingRule(_factors(axes, arrays), _factors(axes, operation.results))
    attend.def_partition(partition, sharding_rule=rule)
    results: Arrays = attend(arrays)
    return results


def _factors(axes: Mapping[str, str], names: Iterable[str]) -> tuple[ArrayMapping, ...]:
    """Sharding spreads between axes of one factor. JAX passes a dict's arrays in the order of their names."""
    shared = {BATCH: "batch", HEAD: "head", KV_HEAD: "head"}
    return tuple(
        ArrayMapping(*(shared.get(role, f"{name}_{axis}") for axis, role in enumerate(axes[name])))
        for name in sorted(names)
    )


class _Shards:
    """Which mesh axes split the batch and the heads, and the program that each device runs."""

    def __init__(self, operation: Operation, axes: Mapping[str, str], mesh: Mesh, arrays: Shaped) -> None:
        self._operation, self._axes, self._mesh = operation, axes, mesh
        self._sizes: dict[str, int] = {}
        proposed: dict[str, MeshAxes] = {}
        for name in ("q", *arrays):
            spec = getattr(arrays[name].sharding, "spec", ())
            self._sizes |= zip(axes[name], arrays[name].shape, strict=True)
            for role, entry in zip(axes[name], spec, strict=False):
                if entry:
                    proposed.setdefault(role, (entry,) if isinstance(entry, str) else entry)

        batch = self._fitting(BATCH, proposed.get(BATCH, ()))
        heads = proposed.get(HEAD) or proposed.get(KV_HEAD, ())
        heads = self._fitting(HEAD, tuple(axis for axis in heads if axis not in batch))
        # With more shards than key-value heads, each shard is given them all and picks the one it reads.
        self._picks_kv_head = self._sizes[KV_HEAD] % self._count(heads) != 0
        self._splits = {BATCH: batch, HEAD: heads, KV_HEAD: () if self._picks_kv_head else heads, OTHER: ()}

    def shardings(self, names: Iterable[str]) -> dict[str, NamedSharding]:
        specs = {name: [self._splits[role] or None for role in self._axes[name]] for name in names}
        return {name: NamedSharding(self._mesh, PartitionSpec(*spec)) for name, spec in specs.items()}

    def run(self, arrays: Arrays) -> Arrays:
        # Under the caller's explicit mesh, JAX would put sharding constraints into one device's program.
        with use_abstract_mesh(AbstractMesh((), ())):
            attend = self._launch_on_kv_head if self._picks_kv_head else self._launch_at_origin
            return self._summed(attend(arrays))

    def _launch_on_kv_head(self, arrays: Arrays) -> Arrays:
        head = self._index(HEAD) // (self._count(self._splits[HEAD]) // self._sizes[KV_HEAD])
        axis = self._axes["k"].index(KV_HEAD)
        picked = {name: lax.dynamic_index_in_dim(arrays[name], head, axis) for name in "kv"}
        results = self._launch_at_origin(arrays | picked)
        for name in "kv":
            if (part := results.get(f"d{name}")) is not None:
                zeros = jnp.zeros(arrays[name].shape, part.dtype)
                results[f"d{name}"] = lax.dynamic_update_index_in_dim(zeros, part, head, axis)
        return results

    def _fitting(self, role: str, mesh_axes: MeshAxes) -> MeshAxes:
        """As many of the mesh axes as split this role evenly. Arrays are gathered along the others."""
        count, kv_heads = self._count(mesh_axes), self._sizes[KV_HEAD]
        cuts_groups = role == HEAD and kv_heads % count and count % kv_heads
        if self._sizes.get(role, 0) % count or cuts_groups:
            return self._fitting(role, mesh_axes[:-1])
        return mesh_axes

    def _count(self, mesh_axes: MeshAxes) -> int:
        return math.prod(self._mesh.shape[axis] for axis in mesh_axes)

    def _index(self, role: str) -> Any:
        return lax.axis_index(self._splits[role]) if self._splits[role] else 0

    def _launch_at_origin(self, arrays: Arrays) -> Arrays:
        """Dropout's origin is fixed when a call is compiled, so there is one call for each shard."""
        options, results = self._operation
        if not options.dropout_p:
            return launch(self._operation, arrays)
        batches, heads = self._starts(BATCH), self._starts(HEAD)
        origins = [
            options._replace(dropout_origin=(batch, head, 0, 0)) for batch in batches for head in heads
        ]
        branches = [partial(launch, Operation(origin, results)) for origin in origins]
        chosen: Arrays = lax.switch(self._index(BATCH) * len(heads) + self._index(HEAD), branches, arrays)
        return chosen

    def _starts(self, role: str) -> list[int]:
        count = self._count(self._splits[role])
        return [shard * self._sizes.get(role, 0) // count for shard in range(count)]

    def _summed(self, results: Arrays) -> Arrays:
        """The gradient of an input that shards share is the sum of theirs."""

        def summed(name: str, result: Array) -> Array:
            own = {axis for role in self._axes[name] for axis in self._splits[role]}
            sharing = tuple(axis for axis in self._splits[BATCH] + self._splits[HEAD] if axis not in own)
            return lax.psum(result.astype(jnp.float32), sharing).astype(result.dtype) if sharing else result

        return {name: summed(name, result) for name, result in results.items()}
