"""Learns a relative-position bias in JAX, with batch and heads sharded over all devices.

Without a GPU, JAX_NUM_CPU_DEVICES=4 makes four devices of one CPU.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

import regard.jax

BATCH, TOKENS, HEADS, DIM = 8, 64, 4, 32


def loss(table: Array, x: Array, key: Array) -> Array:
    """The task is to copy the token three places back."""
    distances = jnp.abs(jnp.arange(TOKENS)[:, None] - jnp.arange(TOKENS))
    bias = table[:, distances]
    out = regard.jax.attention(x, x, x, scale=0.01, bias=bias, causal=True, dropout_p=0.05, rng_state=key)
    return jnp.square(out[:, 3:] - x[:, :-3]).mean()


@jax.jit
def step(table: Array, x: Array, key: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(loss)(table, x, key)
    return value, table - 20 * gradient


def main() -> None:
    model = math.gcd(jax.device_count(), 2)
    mesh = jax.make_mesh((jax.device_count() // model, model), ("data", "model"))
    with jax.set_mesh(mesh):
        tokens = PartitionSpec("data", None, "model")
        x = jax.random.normal(jax.random.key(0), (BATCH, TOKENS, HEADS, DIM), out_sharding=tokens)
        table = jnp.zeros((HEADS, TOKENS))
        for number in range(1, 31):
            value, table = step(table, x, jax.random.key(number))
            if number % 10 == 0:
                print(f"step {number}: loss {value:.4f}")
        print("each head looks back by", *table.argmax(1).tolist())


if __name__ == "__main__":
    main()
