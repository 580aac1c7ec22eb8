"""regard.jax.dot_product_attention against JAX's own."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import assert_alike, normal, qkv, with_gradients

from regard.jax import dot_product_attention

MASK = (normal(2, 1, 19, 23) > 0) & (np.arange(19) != 4)[:, None]
CASES = {
    "plain": (qkv(), {}),
    "no batch axis": ({name: x[0] for name, x in qkv().items()} | {"bias": normal(4, 19, 23)}, {}),
    "causal": (qkv(), {"is_causal": True, "scale": 0.4, "implementation": "xla"}),
    "mask with a blind row": (qkv() | {"mask": MASK, "bias": normal(1, 4, 19, 23, dtype=jnp.float16)}, {}),
    "lengths": (
        qkv(batch=3)
        | {"query_seq_lengths": np.int32([7, 99, 5]), "key_value_seq_lengths": np.int32([30, 2, 0])},
        {"is_causal": True},
    ),
    "key lengths alone": (qkv(keys=19) | {"key_value_seq_lengths": np.int32([19, 5])}, {"is_causal": True}),
    "symmetric window": (qkv(keys=9), {"local_window_size": 3}),
    "causal window": (qkv(), {"local_window_size": (4, 2), "is_causal": True}),
    "window behind the diagonal": (qkv(), {"local_window_size": (5, -2)}),
    "window ahead of it": (qkv(), {"local_window_size": (-6, 8)}),
    "empty window": (qkv(), {"local_window_size": (-1, 0)}),
    "arrays for numbers": (qkv(), {"local_window_size": np.int32([4, 2]), "scale": np.float32([0.3])}),
    "learned scale": (qkv() | {"scale": np.float32(0.3)}, {}),
}


@pytest.mark.parametrize(("arrays", "options"), CASES.values(), ids=CASES)
def test_results_and_gradients_are_those_of_jax(platform, arrays, options):
    def run(function):
        def call(q, k, v, **others):
            return function(q, k, v, **others, **options, return_residual=True)

        with jax.default_matmul_precision("highest"):
            return jax.jit(with_gradients(call))(arrays)

    assert_alike(run(dot_product_attention), run(jax.nn.dot_product_attention))


def test_a_length_beyond_32_bits_hides_nothing(platform):
    out = dot_product_attention(*qkv().values(), key_value_seq_lengths=np.array([2**32 + 1, 23]))
    assert_alike(out, dot_product_attention(*qkv().values()))


def test_half_types_are_kept(platform):
    arrays = qkv(dtype=jnp.bfloat16).values()
    out, residual = dot_product_attention(*arrays, return_residual=True)
    assert (out.dtype, residual.dtype, residual.shape) == (jnp.bfloat16, jnp.bfloat16, (2, 19, 4))
    np.testing.assert_array_equal(dot_product_attention(*arrays), out)


def test_the_signature_is_that_of_jax():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
        ({"local_window_size": (1, None)}, TypeError, "local_window_size"),
        ({"scale": np.ones(23)}, ValueError, r"scale has shape \[23\]"),
        ({"key_value_seq_lengths": np.int32([1])}, ValueError, "key_value_seq_lengths has shape"),
        (
            dict(zip(("query", "key", "value"), qkv(dtype=jnp.float8_e4m3fn).values(), strict=True)),
            TypeError,
            "query is float8_e4m3fn",
        ),
        ({"mask": normal(19, 23)}, TypeError, "mask"),
        ({"value": normal(2, 23, 2, 8)}, ValueError, "value has shape"),
    ],
)
def test_what_it_cannot_honour_is_named(change, error, words):
    arguments = dict(zip(("query", "key", "value"), qkv().values(), strict=True))
    with pytest.raises(error, match=words):
        dot_product_attention(**arguments | change)


def test_a_traced_scale_for_each_key_is_not_taken_for_one_of_each_dim():
    q, k, v = qkv().values()
    dim = q.shape[-1]
    with pytest.raises(ValueError, match="scale has shape"):
        jax.jit(dot_product_attention)(q, k[:, :dim], v[:, :dim], scale=np.ones(dim))
