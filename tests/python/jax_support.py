"""What the tests of regard.jax share. Importing it sets JAX up, so it comes before any use of JAX."""

import os

import jax
import jax.numpy as jnp
import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch's tests share the GPU
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # the tests spend their time compiling


def normal(*shape, dtype=jnp.float32, seed=0):
    """On the host, where making it compiles nothing."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(*leading, batch=2, queries=19, keys=23, heads=4, kv_heads=2, dim=16, dtype=jnp.float32):
    """In the layout bshd."""
    sides = ((queries, heads), (keys, kv_heads), (keys, kv_heads))
    arrays = (normal(*leading, batch, *side, dim, dtype=dtype, seed=n) for n, side in enumerate(sides))
    return dict(zip("qkv", arrays, strict=True))


def with_gradients(function):
    """Turns a function of keywords into one of a dict, which also gives the gradients of its float arrays."""

    def run(arrays):
        learned = {
            name: array
            for name, array in arrays.items()
            if jnp.issubdtype(array.dtype, jnp.floating) and name != "alibi_slopes"
        }
        results, pull_back = jax.vjp(lambda learned: function(**arrays | learned), learned)
        return results, pull_back(jax.tree.map(jnp.cos, results))[0]

    return run


def assert_alike(actual, expected):
    """For float32 results of the same arithmetic, summed in another order."""

    def compare(path, actual, expected):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=str(path))

    jax.tree.map_with_path(compare, actual, expected)


def saved(function, *arguments, platform="cpu"):
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("regard")]
    exporting = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=unchecked)
    return exporting(*arguments).serialize()


def saved_and_loaded(function, *arguments, platform="cpu"):
    return jax.export.deserialize(saved(function, *arguments, platform=platform)).call
