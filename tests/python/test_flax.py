"""Real Flax layers with Regard as their `attention_fn`, against the same layers as they come."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax_support import assert_alike, normal, qkv, with_gradients

import regard.jax
from regard.flax import dot_product_attention

X = normal(2, 9, 16)
REAL = np.arange(9) < np.array([[9], [4]])
CAUSAL = linen.make_causal_mask(REAL)
PADDED = linen.make_attention_mask(REAL, REAL)  # its padded queries see no key
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _in_true_float32():
    with jax.default_matmul_precision("highest"):
        yield


def with_every_gradient(function, *arguments):
    out, pull_back = jax.vjp(function, *arguments)
    return out, pull_back(jnp.cos(out))


def run_linen(attention_fn, x=X, mask=None, **fields):
    layer = linen.MultiHeadDotProductAttention(
        4, **{"deterministic": False} | fields, attention_fn=attention_fn
    )
    variables = linen.MultiHeadDotProductAttention(4).init(KEY, x)
    apply = partial(layer.apply, mask=mask, rngs={"dropout": KEY})
    return jax.jit(partial(with_every_gradient, apply))(variables, x)


def nnx_layer(attention_fn, **fields):
    fields = {"decode": False, "deterministic": False} | fields
    return nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0), **fields)


def run_nnx(attention_fn, fields, keywords):
    graph, parameters, rest = nnx.split(nnx_layer(attention_fn, **fields), nnx.Param, ...)

    def apply(parameters, x):
        return nnx.merge(graph, parameters, rest, copy=True)(x, **keywords)

    return jax.tree.leaves(jax.jit(partial(with_every_gradient, apply))(parameters, X))


LINEN = {
    "causal": {"mask": CAUSAL},
    "padded": {"mask": PADDED, "force_fp32_for_softmax": True},
    "no batch axis": {"x": X[0], "mask": CAUSAL[0]},
    "two batch axes": {"x": normal(3, 2, 9, 16), "mask": PADDED[None]},
    "dropout": {"dropout_rate": 0.4},
    "dropout, padded": {"dropout_rate": 0.4, "mask": linen.combine_masks(CAUSAL, PADDED)},
    "evaluation": {"dropout_rate": 0.4, "deterministic": True},
}


@pytest.mark.parametrize("case", LINEN.values(), ids=LINEN)
def test_linen(platform, case):
    assert_alike(run_linen(dot_product_attention, **case), run_linen(linen.dot_product_attention, **case))


NNX = {
    "grouped and padded": ({"num_kv_heads": 2}, {"mask": PADDED}),
    "causal, padded on the left": ({}, {"is_causal": True, "mask": REAL[:, None, None, ::-1]}),
    "dropout": ({"dropout_rate": 0.4, "num_kv_heads": 2}, {"is_causal": True, "mask": PADDED}),
}


@pytest.mark.parametrize("case", NNX.values(), ids=NNX)
def test_nnx(platform, case):
    assert_alike(run_nnx(dot_product_attention, *case), run_nnx(nnx.dot_product_attention, *case))


def test_decoding_from_a_cache(platform):
    layer = nnx_layer(dot_product_attention, decode=True)
    layer.init_cache(X.shape)
    steps = [layer(X[:, n : n + 1]) for n in range(3)]
    assert_alike(jnp.concatenate(steps, 1), nnx_layer(nnx.dot_product_attention)(X, mask=CAUSAL)[:, :3])


@pytest.mark.parametrize("rate", [0.0, 0.4])
def test_a_learned_bias_and_keys_of_another_length(platform, rate):
    def run(function):
        def call(q, k, v, bias):
            return function(q, k, v, bias, dropout_rate=rate, dropout_rng=KEY, is_causal=True)

        return jax.jit(with_gradients(call))(qkv() | {"bias": normal(4, 19, 23)})

    assert_alike(run(dot_product_attention), run(nnx.dot_product_attention))


def test_dropout_for_each_head_is_regards_own(platform):
    ours = dot_product_attention(*qkv().values(), dropout_rate=0.4, dropout_rng=KEY, broadcast_dropout=False)
    assert_alike(ours, regard.jax.attention(**qkv(), dropout_p=0.4, rng_state=KEY))


def test_types_are_promoted_as_in_flax(platform):
    q, k, v = qkv(dtype=jnp.bfloat16).values()
    assert dot_product_attention(q, k, v.astype(np.float32)).dtype == jnp.float32
    assert dot_product_attention(q, k, v, dtype=jnp.float16, mask=np.ones(23)).dtype == jnp.float16


def test_eight_bits_are_refused():
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        dot_product_attention(*qkv(dtype=jnp.float8_e4m3fn).values())
    with pytest.raises(ValueError, match="precision is '8bit'"):
        dot_product_attention(*qkv(dtype=jnp.bfloat16).values(), precision="8bit")


def test_what_needs_the_weights_is_refused():
    with pytest.raises(ValueError, match="sow_weights"):
        nnx_layer(dot_product_attention)(X, sow_weights=True)
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        run_linen(dot_product_attention, qk_attn_weights_einsum_cls=lambda: jnp.einsum)


@pytest.mark.parametrize("case", [{"mask": CAUSAL}, {"mask": CAUSAL > 0}, LINEN["evaluation"]])
def test_the_plain_call_gets_the_mask_of_linen(platform, case):
    assert_alike(run_linen(regard.jax.attention, **case), run_linen(linen.dot_product_attention, **case))


@pytest.mark.parametrize("precision", ["highest", jax.lax.Precision.HIGHEST])
def test_the_plain_call_takes_the_precision_of_linen(platform, precision):
    ours, theirs = regard.jax.attention, linen.dot_product_attention
    assert_alike(run_linen(ours, precision=precision), run_linen(theirs, precision=precision))


def test_the_plain_call_does_not_lose_the_dropout_of_a_layer():
    with pytest.raises(ValueError, match=r"regard\.flax\.dot_product_attention"):
        run_linen(regard.jax.attention, dropout_rate=0.5)
    with pytest.raises(TypeError, match="dropout_rng"):
        nnx_layer(regard.jax.attention, dropout_rate=0.5)(X)


def test_the_drop_in_serves_linen_as_the_function_of_jax_does(platform):
    case = {"mask": PADDED > 0, "dropout_rate": 0.5}
    ours, theirs = regard.jax.dot_product_attention, jax.nn.dot_product_attention
    assert_alike(run_linen(ours, **case), run_linen(theirs, **case))
