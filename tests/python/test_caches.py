"""Caches in e4m3, and latent ones."""

import ml_dtypes
import pytest
import torch
from accuracy import assert_accurate, check_attention
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, from_numpy, qkv, to_numpy

import regard
from regard.torch import attention, weights

E4M3 = torch.float8_e4m3fn


def with_small_cache(device, dtype=torch.bfloat16):
    q, k, v = qkv(device, dtype, queries=3, keys=200, kv_heads=2, dim=64)
    descales = {"k_descale": torch.rand(2, 2) + 0.5, "v_descale": torch.rand(2) + 0.5}
    return {"q": q, "k": k.to(E4M3), "v": v.to(E4M3)} | {name: x.to(device) for name, x in descales.items()}


@settings(max_examples=60)
@given(data=st.data())
def test_every_option_combines_with_e4m3(device, data):
    call = data.draw(calls(device))
    kv_heads = call["k"].shape[-2 if "page_table" in call else call["layout"].index("h")]
    for name in "kv":
        call[name] = call[name].to(E4M3)
        if (shape := data.draw(st.sampled_from([None, (), (kv_heads,), (1, kv_heads)]))) is not None:
            call[f"{name}_descale"] = (torch.rand(shape) + 0.5).to(device)
    check_attention(**call, learned=())


@pytest.mark.parametrize("cache_type", [torch.bfloat16, E4M3])
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (128, 2)])
def test_latent_attention(device, cache_type, heads, queries):
    q = torch.randn(2, queries, heads, 576, dtype=torch.bfloat16, device=device)
    k = torch.randn(6, 64, 1, 576, device=device).to(cache_type)
    pages = {"page_table": torch.randperm(6).view(2, 3), "seqlens_kv": torch.tensor([150, 70])}
    call = {"q": q, "k": k, "causal": True} | {name: tensor.to(device) for name, tensor in pages.items()}
    check_attention(**call, v=k[..., :512], learned=())
    # The same plan, for a v that is no view of k.
    check_attention(**call, v=torch.randn(k.shape, device=device).to(cache_type)[..., :512], learned=())


def test_the_weights_follow_the_descale(device):
    call = with_small_cache(device, torch.float32)
    found = weights(call["q"], call["k"], k_descale=call["k_descale"])
    torch.testing.assert_close(
        found, weights(call["q"], call["k"].float() * call["k_descale"][:, None, :, None])
    )


def test_under_the_compiler_and_vmap():
    call = with_small_cache("cpu")
    out = attention(**call)
    assert_same(torch.compile(attention, backend="aot_eager", fullgraph=True)(**call), out)
    descales = torch.stack([call["k_descale"], call["k_descale"].flip(0)])
    mapped = torch.vmap(lambda descale: attention(**call | {"k_descale": descale}))(descales)
    assert_same(mapped, torch.stack([out, attention(**call | {"k_descale": descales[1]})]))


def as_numpy(call):
    small = {name: call[name].view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) for name in "kv"}
    return {name: small[name] if name in small else to_numpy(tensor) for name, tensor in call.items()}


def test_on_numpy_and_dlpack_arrays():
    call = with_small_cache("cpu")
    assert_same(regard.forward(**call).out, attention(**call))
    assert_same(from_numpy(regard.forward(**as_numpy(call)).out), attention(**call))


def test_a_descale_may_be_a_numpy_scalar():
    call = with_small_cache("cpu") | {"k_descale": torch.tensor(0.5)}
    arrays = as_numpy(call)
    out = regard.forward(**arrays | {"k_descale": arrays["k_descale"].max()}).out
    assert_same(from_numpy(out), attention(**call))


def test_in_jax(platform):
    from jax_support import jax

    import regard.jax

    call = with_small_cache("cpu")
    arrays = as_numpy(call)
    assert_accurate({"out": from_numpy(regard.jax.attention(**arrays))}, call)
    with pytest.raises(ValueError, match=r"k is float8_e4m3fn .* forward only"):
        jax.grad(lambda q: regard.jax.attention(**arrays | {"q": q}).sum())(arrays["q"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"k_descale": c["k_descale"].half()}, TypeError, "k_descale is float16"),
        (lambda c: {"v_descale": torch.ones(3)}, ValueError, r"v_descale has shape \[3\]"),
        (lambda c: {"k": c["k"].bfloat16(), "v": c["v"].bfloat16()}, ValueError, "k_descale is given"),
        (lambda c: {"v": c["v"].bfloat16()}, TypeError, "v is bfloat16, but must be float8_e4m3fn"),
        (lambda c: {"k": c["k"].to(torch.float8_e5m2)}, TypeError, "k has type float8_e5m2"),
        (lambda c: {"q_descale": c["k_descale"]}, ValueError, "q_descale is given"),
    ],
)
def test_bad_input_is_named(change, error, message):
    call = with_small_cache("cpu")
    with pytest.raises(error, match=message):
        attention(**call | change(call))


def test_no_gradient_flows_through_e4m3(device):
    call = with_small_cache(device)
    out = attention(**call | {"q": call["q"].requires_grad_()})
    with pytest.raises(ValueError, match=r"k is given to backward in float8_e4m3fn"):
        out.sum().backward()
