"""Forward-mode and second derivatives in JAX, against its own on unfused attention."""

import pytest
from jax_support import assert_alike, jax, jnp, normal, qkv

from regard.jax import attention

SIZES = {"queries": 5, "keys": 6, "heads": 2, "kv_heads": 1, "dim": 4}


def fused(arrays):
    return attention(**arrays, causal=True, softcap=2.0, return_lse=True)


def unfused(arrays):
    with jax.default_matmul_precision("highest"):
        x = 2 * jnp.tanh(jnp.einsum("bihd,bjd->bhij", arrays["q"], arrays["k"][:, :, 0]) / 4) + arrays["bias"]
        x = jnp.where(jnp.tri(5, 6, 1, bool), x, -1e30)
        lse = jnp.logaddexp(jax.nn.logsumexp(x, -1), arrays["sinks"][:, None])
        return jnp.einsum("bhij,bjd->bihd", jnp.exp(x - lse[..., None]), arrays["v"][:, :, 0]), lse


def inputs():
    return qkv(**SIZES) | {"bias": normal(1, 2, 5, 6), "sinks": normal(2)}


def directions():
    return {name: normal(*array.shape, seed=7) for name, array in inputs().items()}


def loss_of(results):
    return sum(jnp.sin(result).mean() for result in jax.tree.leaves(results))


def along(function, tangents=None):
    return lambda x: jax.jvp(function, (x,), (tangents or directions(),))[1]


def gradient(function):
    return jax.grad(lambda x: loss_of(function(x)))


def of_one(name, transform):
    return lambda f: lambda x: transform(lambda array: loss_of(f(x | {name: array})))(x[name])


WAYS = {
    "jvp": along,
    "grad of grad": lambda f: gradient(gradient(f)),
    "forward over backward": lambda f: along(gradient(f)),
    "backward through jvp": lambda f: gradient(along(f)),
    "backward to the tangents": lambda f: gradient(lambda x: along(f, x)(x)),
    "under remat": lambda f: gradient(gradient(jax.checkpoint(f))),
    "jacfwd": of_one("q", jax.jacfwd),
    "hessian": of_one("k", jax.hessian),
    "reverse over forward": of_one("bias", lambda f: jax.jacrev(jax.jacfwd(f))),
    "mapped": lambda f: lambda x: jax.vmap(gradient(along(f)))(jax.tree.map(lambda a: jnp.stack([a, -a]), x)),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_differentiate(platform, way):
    assert_alike(jax.jit(WAYS[way](fused))(inputs()), jax.jit(WAYS[way](unfused))(inputs()))


def test_without_jit():
    assert_alike(gradient(along(fused))(inputs()), jax.jit(gradient(along(unfused)))(inputs()))


def test_on_a_sharded_batch():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
    split = jax.sharding.NamedSharding(mesh, jax.P("data"))
    arrays = inputs() | jax.device_put(qkv(**SIZES), split)
    run = jax.jit(gradient(gradient(fused)))
    assert_alike(run(arrays), run(inputs()))


@pytest.mark.parametrize("outer", [along, gradient])
def test_derivatives_that_do_not_exist_raise(outer):
    for inner in (gradient(gradient(fused)), along(gradient(fused)), gradient(along(fused))):
        with pytest.raises(NotImplementedError, match=r"third derivative|of its forward-mode"):
            jax.jit(outer(inner))(inputs())
    with pytest.raises(NotImplementedError, match="of its forward-mode"):
        along(along(fused))(inputs())
