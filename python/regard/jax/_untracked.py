"""Dropout's key under `pmap` and `shard_map(check_vma=False)`, where types do not tell which arrays vary."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from regard.jax._operation import Arrays


def key_of_own_shard(key: Array, arrays: Arrays) -> Array:
    """Folds the shard's index into the key, for each untracked axis where the data differs but not the key.

    The devices compare checksums to find those axes. Folding in every axis would give replicas of the same
    data different results.
    """
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1 and not _is_tracked(axis)]
    if not axes:
        return key
    data = sum(_checksum(array) for name, array in arrays.items() if name != "rng_state")
    own = jnp.stack([jax.random.bits(key, (), jnp.uint32), data])
    for axis in sorted(axes, key=str):
        key_varies, data_varies = (lax.all_gather(own, axis) != own[None]).any(0)
        key = jnp.where(data_varies & ~key_varies, jax.random.fold_in(key, lax.axis_index(axis)), key)
    return key


def _is_tracked(axis: object) -> bool:
    return bool(jax.typeof(lax.axis_index(axis)).manual_axis_type.varying)


def _checksum(array: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(array).astype(jnp.float32), jnp.uint32).sum(
        dtype=jnp.uint32
    )
