"""regard.jax under JAX's transformations, against plain calls."""

from functools import partial

import jax
import numpy as np
import pytest
from jax_support import assert_alike, normal, qkv, with_gradients

from regard.jax import attention

COUNT = 3
causal = partial(attention, causal=True, return_lse=True)


def mapped(arrays, *names):
    """Each of the named arrays, `COUNT` times over with different values."""
    return {name: np.stack([np.roll(arrays[name], n) for n in range(COUNT)]) for name in names}


def launches(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("custom_call @regard")


@pytest.mark.parametrize(
    ("arrays", "names", "loops"),
    [
        (qkv() | {"seqlens_kv": np.array([23, 9])}, ("q", "k", "v", "seqlens_kv"), False),
        (qkv() | {"mask": normal(19, 23) > 0, "alibi_slopes": normal(4) / 9}, ("q",), False),
        (qkv() | {"bias": normal(2, 1, 19, 23)}, ("bias",), False),
        (qkv(batch=1) | {"bias": normal(1, 4, 19, 23), "mask": normal(1, 1, 19, 23) > -1}, ("v",), False),
        (qkv() | {"bias": normal(4, 19, 23)}, ("q", "k", "v"), True),
        (qkv() | {"sinks": normal(4)}, ("sinks",), True),
    ],
)
def test_vmap_equals_a_loop(platform, arrays, names, loops):
    stacks = mapped(arrays, *names)
    one = jax.jit(lambda each: with_gradients(causal)(arrays | each))
    each = [one({name: stack[n] for name, stack in stacks.items()}) for n in range(COUNT)]
    together = jax.jit(jax.vmap(one))
    assert_alike(together(stacks), jax.tree.map(lambda *parts: np.stack(parts), *each))
    assert ("stablehlo.while" in together.lower(stacks).as_text()) == loops


def test_grad_of_nested_vmap_over_inner_axes(platform):
    arrays = qkv(2, 3, batch=1)
    sbhd = {name: array.transpose(3, 0, 2, 1, 4, 5) for name, array in arrays.items()}
    inner = jax.vmap(partial(attention, layout="sbhd"), in_axes=2, out_axes=0)
    nested = jax.vmap(inner, in_axes=1, out_axes=0)
    out, gradients = jax.jit(with_gradients(lambda q, k, v: nested(q, k, v)))(sbhd)
    flat = {name: array.reshape(6, *array.shape[3:]) for name, array in arrays.items()}
    expected, expected_gradients = jax.jit(with_gradients(attention))(flat)
    assert_alike(out.reshape(expected.shape), expected)
    assert_alike(gradients["k"].transpose(1, 3, 2, 0, 4, 5).reshape(6, 23, 2, 16), expected_gradients["k"])


def test_vmap_over_keys_drops_what_each_call_would(platform):
    drop = jax.jit(lambda key: attention(**qkv(), dropout_p=0.4, rng_state=key))
    keys = jax.random.split(jax.random.key(0), COUNT)
    np.testing.assert_array_equal(jax.vmap(drop)(keys), [drop(key) for key in keys])


def test_vmap_over_packed_sequences(platform):
    arrays = {name: array[:, 0] for name, array in qkv(COUNT, batch=1, keys=19).items()}
    offsets = np.array([[0, 5, 19], [0, 0, 12], [0, 18, 19]])
    packed = jax.jit(lambda x, cu: attention(**x, layout="thd", cu_seqlens_q=cu, cu_seqlens_kv=cu))
    each = [packed({name: array[n] for name, array in arrays.items()}, offsets[n]) for n in range(COUNT)]
    assert_alike(jax.vmap(packed)(arrays, offsets), np.stack(each))


def test_remat_in_a_scan_recomputes_the_same_dropout(platform):
    def model(wrap, q, k, v):
        def layer(x, key):
            return attention(x, k, v, causal=True, dropout_p=0.3, rng_state=key), None

        return jax.lax.scan(wrap(layer), q, jax.random.split(jax.random.key(0), 2))[0]

    plain, recomputing = (with_gradients(partial(model, wrap)) for wrap in (lambda f: f, jax.remat))
    assert_alike(jax.jit(recomputing)(qkv()), jax.jit(plain)(qkv()))
    assert (launches(plain, qkv()), launches(recomputing, qkv())) == (2, 3)


def test_eager_calls_equal_compiled_ones(platform):
    run = with_gradients(causal)
    expected = jax.jit(run)(qkv())
    assert_alike(run(qkv()), expected)
    with jax.disable_jit():
        assert_alike(run(qkv()), expected)


def test_a_gradient_may_flow_from_lse_alone(platform):
    q, k, v = qkv().values()
    dq = jax.grad(lambda q: attention(q, k, v, scale=1.0, return_lse=True)[1].sum())(q)
    assert_alike(dq, attention(q, k, k, scale=1.0))


def test_only_the_gradients_asked_for_are_computed():
    q, k, v = qkv().values()
    text = str(jax.make_jaxpr(jax.grad(lambda k: attention(q, k, v, bias=normal(19, 23)).sum()))(k))
    assert "results=('dk',)" in text


def test_64_bit_mode(platform):
    arrays = qkv() | {"seqlens_kv": np.array([23, 9]), "rng_state": jax.random.key(3)}
    expected = attention(**arrays, dropout_p=0.2)
    with jax.enable_x64():
        np.testing.assert_array_equal(attention(**arrays, dropout_p=0.2), expected)


def test_derivatives_that_do_not_exist_raise():
    q, k, v = qkv().values()

    def total(q, **keywords):
        return attention(q, k, v, **keywords).sum()

    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        jax.grad(lambda slopes: total(q, alibi_slopes=slopes))(normal(4))
    with pytest.raises(ValueError, match="page_table"):
        jax.grad(partial(total, page_table=np.array([[1], [0]]), seqlens_kv=np.array([3, 4])))(q)
