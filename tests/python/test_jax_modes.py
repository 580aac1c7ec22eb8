"""JAX's strict and debugging modes, under which Regard does as JAX's own attention does."""

from contextlib import ExitStack
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import assert_alike, qkv, with_gradients

import regard.flax
from regard.jax import attention, dot_product_attention

LENGTHS = {"query_seq_lengths": np.int32([19, 5]), "key_value_seq_lengths": np.int32([0, 9])}
BLIND = np.broadcast_to(np.arange(19)[:, None] != 4, (1, 1, 19, 23))
CALLS = {
    "attention": lambda q, k, v: attention(q, k, v, mask=BLIND, dropout_p=0.1, rng_state=jax.random.key(0)),
    "drop-in": lambda q, k, v: dot_product_attention(q, k, v, **LENGTHS, return_residual=True),
    "flax": lambda q, k, v: regard.flax.dot_product_attention(
        q, k, v, mask=BLIND, dropout_rate=0.1, dropout_rng=jax.random.key(0)
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("how", ["eager", "jit", "disable_jit"])
def test_a_query_that_sees_no_key_passes_every_check(platform, call, how, monkeypatch):
    monkeypatch.setenv("REGARD_DETERMINISTIC", "1")
    run = with_gradients(jax.jit(call) if how == "jit" else call)
    arrays = qkv(dtype=jnp.bfloat16)
    with jax.disable_jit(how == "disable_jit"), ExitStack() as modes:
        expected = run(arrays)
        modes.enter_context(jax.debug_infs(True))
        modes.enter_context(jax.debug_nans(True))
        modes.enter_context(jax.numpy_rank_promotion("raise"))
        modes.enter_context(jax.numpy_dtype_promotion("strict"))
        jax.tree.map(np.testing.assert_array_equal, run(arrays), expected)


def test_the_drop_in_equals_the_function_of_jax_under_them(platform):
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(*qkv().values(), **LENGTHS)
    with jax.debug_infs(True), jax.numpy_rank_promotion("raise"):
        assert_alike(dot_product_attention(*qkv().values(), **LENGTHS), expected)


@pytest.mark.parametrize("wrap", [partial, jax.jit], ids=["eager", "jit"])
def test_a_true_nan_or_infinity_is_reported(platform, wrap):
    q, k, v = qkv().values()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\) encountered in regard"):
        wrap(attention)(q * np.nan, k, v)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\) encountered in regard"):
        wrap(partial(attention, return_lse=True))(q, k, v, mask=BLIND)
