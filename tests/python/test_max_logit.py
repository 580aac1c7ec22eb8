"""`return_max_logit`."""

import math

import pytest
import torch
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import unfused
from support import assert_same, qkv, with_gradients

from regard.torch import attention


def expected_of(call):
    x = unfused(**{name: x.cpu() if torch.is_tensor(x) else x for name, x in call.items()}).x
    return torch.nn.functional.pad(x.transpose(0, 1).flatten(1), (0, 1), value=-math.inf).amax(1)


@settings(max_examples=60)
@given(data=st.data())
def test_it_is_each_heads_largest_visible_score(device, data):
    call = data.draw(calls(device))
    *_, largest = attention(**call, return_lse=data.draw(st.booleans()), return_max_logit=True)
    # Under a soft cap, 16-bit types may use the hardware's tanh, which has 11 bits.
    torch.testing.assert_close(largest.cpu().double(), expected_of(call), rtol=2**-10, atol=1e-5)


def test_a_late_and_small_rise_is_seen(device):
    q, k, v = qkv(device, torch.bfloat16, queries=300, keys=1000, dim=64)
    k = (k[:, :1] * torch.linspace(0.9, 1, 1000, device=device)[:, None, None]).to(k.dtype)
    largest = attention(q, k, v, return_max_logit=True)[1]
    torch.testing.assert_close(largest.cpu(), expected_of({"q": q, "k": k, "v": v}).float())


@pytest.mark.parametrize("compiled", [False, True])
def test_it_has_no_gradient_and_leaves_the_others(compiled):
    def attend(q, k, v):
        out, lse, largest = attention(q, k, v, return_lse=True, return_max_logit=True)
        assert (largest.requires_grad, lse.requires_grad, largest.shape) == (False, True, (4,))
        return out

    inputs = qkv("cpu")
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    assert_same(with_gradients(function, *inputs), with_gradients(attention, *inputs))


def test_beside_out_and_under_vmap(device):
    q, k, v = qkv(device)
    out, largest = attention(q, k, v, return_max_logit=True)
    assert_same(attention(q, k, v, return_max_logit=True, out=torch.empty_like(q)), (out, largest))
    mapped = torch.vmap(lambda q: attention(q, k, v, return_max_logit=True)[1])(torch.stack([q, 2 * q]))
    torch.testing.assert_close(mapped, torch.stack([largest, 2 * largest]))


def test_with_no_query_it_is_minus_infinity(device):
    largest = attention(*qkv(device, queries=0, keys=3), return_max_logit=True)[1]
    assert_same(largest, torch.full((4,), -math.inf, device=device))


def test_in_jax(platform):
    from jax_support import assert_alike, jax, qkv

    import regard.jax

    def loss(q, k, v):
        out, largest = regard.jax.attention(q, k, v, causal=True, return_max_logit=True)
        return out.sum() + largest.sum(), largest

    arrays = qkv()
    dq, largest = jax.jit(jax.grad(loss, has_aux=True))(*arrays.values())
    call = {name: torch.from_numpy(array) for name, array in arrays.items()}
    assert_alike(largest, expected_of(call | {"causal": True}).float().numpy())
    assert_alike(
        dq, jax.grad(lambda *arrays: regard.jax.attention(*arrays, causal=True).sum())(*arrays.values())
    )
