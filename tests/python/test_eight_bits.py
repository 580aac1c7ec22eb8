"""8-bit products in the bindings. These run on the CPU: a GPU's rounding is for `regard check`."""

from functools import partial

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_accurate
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_support import jax, saved_and_loaded
from models import small, tokens
from support import Recorder, assert_same, from_numpy, qkv, to_numpy
from torch.utils.checkpoint import checkpoint

import regard
import regard.flash_attn_interface as fa
from regard.torch import attention, explain, patch, weights

E4M3 = torch.float8_e4m3fn


def in_eight_bits():
    call = {name: tensor.to(E4M3) for name, tensor in zip("qkv", qkv("cpu", kv_heads=2), strict=True)}
    return call | {f"{name}_descale": torch.rand(2, 2) + 0.5 for name in "qkv"}


def as_numpy(call):
    narrow = {name: call[name].view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) for name in "qkv"}
    return {name: narrow[name] if name in narrow else tensor.numpy() for name, tensor in call.items()}


def precisions_in(function, *inputs):
    with Recorder() as recorder:
        function(*inputs)
    return {arguments.get("precision") for arguments, _ in recorder.calls}


@settings(max_examples=30)
@given(data=st.data())
def test_every_option_combines_with_e4m3_queries(data):
    call = data.draw(calls("cpu", patterns=True))
    call |= {name: call[name].to(E4M3) for name in "qkv"} | {"q_descale": torch.rand(()) + 0.5}
    call |= {name: call[name].float() for name in call.keys() & {"bias", "sinks"}}
    out, lse = attention(**call, return_lse=True)
    assert_accurate({"out": out, "lse": lse}, call)


def test_every_way_in_gives_bfloat16():
    call = in_eight_bits()
    out, arrays = attention(**call), as_numpy(call)
    assert_accurate({"out": out}, call)
    assert_same(torch.compile(attention, backend="aot_eager", fullgraph=True)(**call), out)
    assert_same(attention(**call, out=torch.empty_like(out)), out)
    assert_same(torch.vmap(lambda q: attention(**call | {"q": q}))(call["q"][None])[0], out)
    with torch.autocast("cpu", torch.float16):
        assert_same(attention(**call, bias=torch.zeros(1, dtype=torch.bfloat16)), out)
    assert_same(fa.flash_attn_func(**call), out)
    assert_same(regard.forward(**call).out, out)
    assert_same(from_numpy(regard.forward(**arrays).out), out)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(
            from_numpy(saved_and_loaded(lambda arrays: regard.jax.attention(**arrays), arrays)(arrays)), out
        )


def test_the_weights_follow_the_descale():
    call = in_eight_bits()
    q = call["q"].float() * call["q_descale"].repeat_interleave(2, 1)[:, None, :, None]
    found = weights(call["q"], call["k"], q_descale=call["q_descale"])
    torch.testing.assert_close(found, weights(q, call["k"].float()))


def test_flash_attention_3_appends_e4m3_as_it_is():
    call = in_eight_bits()
    caches = {f"{name}_cache": torch.zeros_like(call[name]) for name in "kv"}
    assert_same(fa.flash_attn_with_kvcache(**call, **caches, cache_seqlens=0), attention(**call))
    assert_same(caches["k_cache"].float(), call["k"].float())


def test_where_8_bits_are_no_faster_it_runs_in_16_and_says_so():
    inputs = qkv("cpu", torch.bfloat16)
    assert_same(attention(*inputs, precision="8bit"), attention(*inputs))
    assert "in 16 bits" in explain(*inputs, precision="8bit").kernel


@pytest.mark.parametrize(
    "function",
    [
        partial(attention, *qkv("cpu", torch.bfloat16)),
        partial(attention, *qkv("meta", torch.bfloat16)),
        partial(regard.forward, *qkv("cpu", torch.bfloat16)),
        partial(regard.jax.attention, *map(to_numpy, qkv("cpu", torch.bfloat16))),
        patch,
        regard.transformers.register,
    ],
)
def test_an_unknown_precision_is_named(function):
    with pytest.raises(ValueError, match="precision is 'fp8'; it must be one of None, '8bit'"):
        function(precision="fp8")


@pytest.mark.parametrize(
    ("dtype", "precision", "words"), [(E4M3, None, "q is"), (torch.bfloat16, "8bit", "precision")]
)
def test_no_derivative_flows_through_them(dtype, precision, words):
    inputs, sinks = [tensor.to(dtype) for tensor in qkv("cpu")], torch.zeros(4, requires_grad=True)
    refused = partial(pytest.raises, ValueError, match=f"^{words} .*forward only")

    def function(sinks):
        return attention(*inputs, sinks=sinks, precision=precision).float().sum()

    for each in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        with refused():
            each(sinks).backward()
    with refused():
        torch.func.jvp(function, (sinks,), (sinks,))
    arrays = [tensor.float().numpy().astype(str(dtype).removeprefix("torch.")) for tensor in inputs]
    with refused():
        jax.grad(lambda sinks: regard.jax.attention(*arrays, sinks=sinks, precision=precision).sum())(
            sinks.detach().numpy()
        )


def test_the_newest_patch_gives_its_precision_to_calls_in_16_bits():
    used = partial(precisions_in, F.scaled_dot_product_attention)
    halves = qkv("cpu", torch.bfloat16, grad=True)
    with patch(precision="8bit"):
        assert (used(*halves), used(*qkv("cpu"))) == ({"8bit"}, {None})
        with patch():
            assert used(*halves) == {None}
        with pytest.raises(ValueError, match=r"^precision"):
            F.scaled_dot_product_attention(*halves).sum().backward()
    assert patch(precision="8bit")(used)(*halves) == {"8bit"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_patched_call_in_its_own_precision(reentrant):
    def loss():
        halves = qkv("cpu", torch.bfloat16, grad=True)
        return checkpoint(F.scaled_dot_product_attention, *halves, use_reentrant=reentrant).sum()

    with patch():
        exact = loss()
        with patch(precision="8bit"):
            rounded = loss()
            assert precisions_in(exact.backward) == {None}
        with pytest.raises(ValueError, match=r"^precision"):
            rounded.backward()


def test_transformers_models_take_the_registered_precision():
    model = small("llama")
    ids = tokens(model, 1, 5)
    try:
        regard.transformers.register(precision="8bit")
        assert precisions_in(model, ids) == {None}
        assert precisions_in(model.bfloat16(), ids) == {"8bit"}
    finally:
        regard.transformers.register()
    assert precisions_in(model, ids) == {None}
