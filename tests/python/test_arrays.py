"""regard.forward and regard.backward, on NumPy and DLPack arrays."""

import ctypes

import jax
import jax_support
import numpy as np
import pytest
import torch
from accuracy import assert_accurate
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, assert_same, from_numpy, lazily_negated, qkv, to_numpy

import regard
import regard.torch


class Bare:
    """Has DLPack, and nothing else."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


def check(call, convert, restore, kind):
    """Runs a call of PyTorch's tensors on arrays of another kind."""
    outputs = regard.forward(**{name: convert(x) if torch.is_tensor(x) else x for name, x in call.items()})
    results = dict(zip(("out", "lse"), outputs, strict=True))
    dout, dlse = (torch.randn_like(restore(result)) for result in results.values())
    if "page_table" not in call:
        gradients = regard.backward(outputs, convert(dout), convert(dlse))._asdict()
        results |= {name: gradient for name, gradient in gradients.items() if name[1:] in call}
    assert all(isinstance(result, kind) for result in results.values())
    assert_accurate({name: restore(result) for name, result in results.items()}, call, dout, dlse)


def simple_call(dtype, device="cpu"):
    tensors = dict(zip("qkv", qkv(device, dtype, keys=23, kv_heads=2), strict=True))
    return tensors | {"mask": torch.rand(19, 23, device=device) < 0.8, "sinks": torch.randn(4, device=device)}


@settings(max_examples=20)
@given(data=st.data())
def test_any_legal_call_on_numpy(data):
    check(data.draw(calls("cpu", patterns=True)), to_numpy, from_numpy, np.ndarray)


@settings(max_examples=20)
@given(data=st.data())
def test_any_legal_call_through_dlpack(device, data):
    check(data.draw(calls(device)), lambda x: x, lambda x: x, torch.Tensor)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_array_of_no_library_gives_numpy(dtype):
    check(simple_call(dtype), Bare, from_numpy, np.ndarray)


def test_jax_arrays_on_the_cpu():
    cpu = jax.devices("cpu")[0]
    check(simple_call(torch.bfloat16), lambda x: jax.device_put(to_numpy(x), cpu), from_numpy, jax.Array)


def test_cupy_on_its_own_stream(gpu):
    cupy = pytest.importorskip("cupy")
    q, k, v = qkv(gpu, torch.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = regard.forward(*map(cupy.from_dlpack, (q, k, v)), causal=True, stream=stream.ptr).out
        assert isinstance(out, cupy.ndarray)
        assert_same(torch.from_dlpack(out), regard.torch.attention(q, k, v, causal=True))


def test_reversed_and_read_only_arrays():
    q, k, v = jax_support.qkv().values()
    k, v = k[:, ::-1], np.broadcast_to(v[:1], v.shape)
    np.testing.assert_array_equal(regard.forward(q, k, v).out, regard.forward(q, k.copy(), v.copy()).out)


def test_lazily_negated_views_and_zero_tensors_have_their_values(device):
    q, k, v = qkv(device)
    plain, negated = (regard.forward(q, k, value) for value in (v, lazily_negated(v)))
    assert_same(negated.out, plain.out)
    torch.testing.assert_close(regard.backward(negated, lazily_negated(q)), regard.backward(plain, q))
    zeros = torch._efficientzerotensor((2, *k.shape), device=device)[1]
    torch.testing.assert_close(regard.forward(q, zeros, v).out, v.mean(1, keepdim=True).expand_as(q))


def test_another_major_version_of_dlpack_is_refused():
    q, k, v = qkv("cpu")
    capsule, future = v.__dlpack__(max_version=(1, 0)), Bare(v)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    ctypes.c_uint32.from_address(managed).value = 2
    future.__dlpack__ = lambda **_: capsule
    with pytest.raises(TypeError, match="v comes as DLPack 2"):
        regard.forward(q, k, future)


def test_only_the_gradients_asked_for_are_computed():
    outputs = regard.forward(**jax_support.qkv(), sinks=jax_support.normal(4))
    everything, some = (regard.backward(outputs, outputs.out, wrt=wrt) for wrt in (None, ["sinks", "k"]))
    assert (some.dq, some.dv, some.dbias, everything.dbias) == (None,) * 4
    np.testing.assert_array_equal(some.dk, everything.dk)
    np.testing.assert_array_equal(some.dsinks, everything.dsinks)
    with pytest.raises(ValueError, match="wrt is 'bias'"):
        regard.backward(outputs, outputs.out, wrt=["bias"])
    with pytest.raises(TypeError, match="outputs has type ndarray"):
        regard.backward(outputs.out, outputs.out)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": np.zeros((2, 19, 4, 16))}, TypeError, "q has type float64"),
        ({"q": np.zeros((2, 19, 4, 16), ">f4")}, TypeError, "byte order"),
        ({"sinks": np.zeros(4, "f4,i1")["f0"]}, ValueError, "sinks has strides"),
        ({"sinks": torch.zeros(4, dtype=torch.complex64)}, TypeError, "sinks has type complex64"),
        ({"mask": [True]}, TypeError, "mask has type list"),
        ({"v": np.zeros((2, 22, 2, 16), "f4")}, ValueError, "v has shape"),
        ({"dropout_p": 0.1}, ValueError, "rng_state"),
        ({"shift": 1}, TypeError, "shift"),
        ({"backend": "hopper"}, regard.Unsupported, "hopper"),
    ],
)
def test_bad_input(change, error, words):
    with pytest.raises(error, match=words):
        regard.forward(**jax_support.qkv() | change)
