"""One device's part of a sharded call.

Batch entries and heads are independent, so each device computes its own and nothing is gathered.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxlib.xla_client import HloSharding, OpSharding

from regard._origins import at_origin, knows_place
from regard.jax._hlo import all_reduce, partition_id
from regard.jax._launch import CAPTURABLE_TARGET, launch
from regard.jax._operation import BATCH, HEAD, KV_HEAD, Arrays, Operation, Shaped

Grid = np.ndarray[Any, Any]
"""Device numbers, with the axes [batch shards, head shards, replicas]."""


class Shards:
    """How the devices split the batch and the heads, and the program that each runs.

    `types` and `shardings` are those of the inputs, and then those of the results.
    """

    def __init__(
        self, platform: str, operation: Operation, types: Shaped, shardings: Sequence[HloSharding]
    ) -> None:
        self._operation = operation
        self._launch = partial(launch, CAPTURABLE_TARGET, platform)
        self._axes = operation.split_axes(types)
        self._sizes = {BATCH: 1}
        for name, roles in self._axes.items():
            self._sizes |= zip(roles, types[name].shape, strict=True)

        # The array whose sharding divides the work most finely decides the split.
        grids = map(self._proposed, self._axes.values(), shardings)
        self._grid = max(grids, key=lambda grid: grid.shape[0] * grid.shape[1])
        # With more shards than key-value heads, each shard is given them all and picks the one it reads.
        self._picks_kv_head = self._sizes[KV_HEAD] % self._grid.shape[1] != 0
        self._grid_axes = {BATCH: 0, HEAD: 1} | ({} if self._picks_kv_head else {KV_HEAD: 1})

    def shardings(self) -> list[HloSharding]:
        return list(map(self._sharding, self._axes.values()))

    def run(self, *arrays: Array) -> list[Array]:
        attend = self._launch_on_kv_head if self._picks_kv_head else self._launch_at_origin
        results = attend(dict(zip(self._axes, arrays, strict=False)))
        return [self._summed(results[name], self._axes[name]) for name in self._operation.results]

    def _proposed(self, roles: str, sharding: HloSharding) -> Grid:
        """The grid that one array's sharding suggests, reduced until it splits batch and heads evenly."""
        if not sharding.is_tiled():
            return np.zeros((1, 1, 1), int)
        # The two axes at the end stand in for a role that the array lacks.
        devices = np.reshape(
            sharding.tile_assignment_devices(), (*sharding.tile_assignment_dimensions(), 1, 1)
        )
        roles = roles.replace(KV_HEAD, HEAD)
        axes = [roles.index(role) if role in roles else spare for role, spare in ((BATCH, -1), (HEAD, -2))]
        devices = np.moveaxis(devices, axes, (0, 1))
        batches = math.gcd(devices.shape[0], self._sizes[BATCH])
        heads, kv_heads = math.gcd(devices.shape[1], self._sizes[HEAD]), self._sizes[KV_HEAD]
        if heads % kv_heads:  # it would cut groups unevenly
            heads = math.gcd(heads, kv_heads)
        devices = devices.reshape(batches, devices.shape[0] // batches, heads, -1)
        return devices.swapaxes(1, 2).reshape(batches, heads, -1)

    def _sharding(self, roles: str) -> HloSharding:
        tiles = [self._grid.shape[self._grid_axes[role]] if role in self._grid_axes else 1 for role in roles]
        if math.prod(tiles) == 1:
            return HloSharding.replicate()
        devices = np.ascontiguousarray(self._by_tile(self._grid, roles).reshape(*tiles, -1))
        return HloSharding.subgroup_with_device_ordering(devices, [OpSharding.Type.REPLICATED])

    def _by_tile(self, grid: Grid, roles: str) -> Grid:
        """A row for each tile of an array, with the devices that hold it."""
        axes = [self._grid_axes[role] for role in roles if role in self._grid_axes]
        tiles = math.prod(grid.shape[axis] for axis in axes)
        return np.moveaxis(grid, axes, range(len(axes))).reshape(tiles, -1)

    def _summed(self, result: Array, roles: str) -> Array:
        """Sums a result over the shards that share it, as the gradient of a shared input needs."""
        groups = np.concatenate([self._by_tile(grid, roles) for grid in np.moveaxis(self._grid, 2, 0)])
        return all_reduce(result, groups) if groups.shape[1] > 1 else result

    def _own_shard(self) -> Array:
        """This device's place among the shards, counted along the heads first."""
        shards = np.argsort(self._grid, axis=None) // self._grid.shape[2]
        return jnp.asarray(shards, jnp.int32)[partition_id()]

    def _launch_on_kv_head(self, arrays: Arrays) -> Arrays:
        """Runs on the one key-value head that this shard reads. The other heads' gradients are 0."""
        shards = self._grid.shape[1]
        head = self._own_shard() % shards // (shards // self._sizes[KV_HEAD])
        axes = {name: roles.index(KV_HEAD) for name, roles in self._axes.items() if KV_HEAD in roles}
        picked = {
            name: lax.dynamic_index_in_dim(arrays[name], head, axes[name]) for name in axes if name in arrays
        }
        results = self._launch_at_origin(arrays | picked)
        for name, part in results.items():
            if name in axes:
                zeros = jnp.zeros_like(part).repeat(self._sizes[KV_HEAD], axes[name])
                results[name] = lax.dynamic_update_index_in_dim(zeros, part, head, axes[name])
        return results

    def _launch_at_origin(self, arrays: Arrays) -> Arrays:
        """Runs this shard, telling dropout and a score function its first batch entry and head.

        Those are static options, so the program holds a call for each shard and branches to its own.
        """
        batches, heads, _ = self._grid.shape
        if not knows_place(self._operation.options, "batch", "head") or batches * heads == 1:
            return self._launch(self._operation, arrays)
        origins = [
            (batch * self._sizes[BATCH] // batches, head * self._sizes[HEAD] // heads)
            for batch, head in np.ndindex(batches, heads)
        ]
        moved = (self._operation.with_options(**at_origin(self._operation.options, *at)) for at in origins)
        branches = [partial(self._launch, operation) for operation in moved]
        chosen: Arrays = lax.switch(self._own_shard(), branches, arrays)
        return chosen
