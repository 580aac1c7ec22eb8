"""regard.jax.attention against the oracle, and what it refuses."""

import inspect
import os
import subprocess
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from accuracy import LEARNED, assert_accurate
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_support import normal, qkv
from support import from_numpy, to_numpy

import regard
from regard.jax import attention, explain

LARGE_IDS = {f"segment_ids_{side}": np.repeat([[1] * 9 + [2**32 + 1] * 10], 2, 0) for side in ("q", "kv")}


def check_against_oracle(call, learned=LEARNED):
    """`call` holds PyTorch's tensors."""
    arrays = {name: to_numpy(value) for name, value in call.items() if torch.is_tensor(value)}
    options = {name: value for name, value in call.items() if name not in arrays}
    if call.get("dropout_p"):
        key = arrays["rng_state"] = jax.random.key(7)
        call = call | {
            "rng_state": from_numpy(np.asarray(jax.random.bits(key, (4,), "uint32")).view(np.int64))
        }
    function = partial(attention, return_lse=True, **options)
    leaves = {name: arrays[name] for name in learned if name in arrays and "page_table" not in call}
    seeds = [normal(*result.shape, dtype=result.dtype) for result in jax.eval_shape(function, **arrays)]

    @jax.jit
    def run(arrays, leaves, seeds):
        (out, lse), pull_back = jax.vjp(lambda leaves: function(**arrays | leaves), leaves)
        return {"out": out, "lse": lse} | {f"d{name}": x for name, x in pull_back(tuple(seeds))[0].items()}

    results = jax.tree.map(from_numpy, run(arrays, leaves, seeds))
    assert_accurate(results, call, *map(from_numpy, seeds))


def tensors(**arguments):
    return {name: from_numpy(value) for name, value in arguments.items()}


@settings(max_examples=25)
@given(data=st.data())
def test_any_legal_call_is_accurate(platform, data):
    check_against_oracle(data.draw(calls("cpu", patterns=True)))


@pytest.mark.parametrize(
    "shape", [(), (23,), (19, 23), (4, 19, 23), (2, 1, 19, 23), (2, 1, 1, 23), (2, 4, 19, 1)]
)
def test_bias_of_any_shape_learns_alone(platform, shape):
    check_against_oracle(tensors(**qkv(dtype=jnp.bfloat16), bias=normal(*shape)), learned=["bias"])


def test_a_shared_bias_with_unaligned_rows(platform):
    check_against_oracle(tensors(**qkv(dtype=jnp.bfloat16), bias=normal(4, 19, 23, dtype=jnp.bfloat16)))


def test_segments_with_positions_and_dropout(platform):
    segments = {}
    for side, tokens in (("q", 19), ("kv", 23)):
        segments[f"segment_ids_{side}"] = np.arange(2 * tokens).reshape(2, tokens) % 3
        segments[f"segment_pos_{side}"] = np.arange(2 * tokens).reshape(2, tokens) % 7
    check_against_oracle(tensors(**qkv(dtype=jnp.float16), **segments) | {"causal": True, "dropout_p": 0.3})


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_axes(platform, empty):
    arrays = qkv(**{empty: 0})
    out, pull_back = jax.vjp(attention, *arrays.values())
    for result, like in zip((out, *pull_back(out + 1)), "qqkv", strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(arrays[like]), strict=True)


def test_dropout_follows_the_key(platform):
    drop = jax.jit(lambda key: attention(**qkv(), dropout_p=0.5, rng_state=key))
    np.testing.assert_array_equal(drop(jax.random.key(1)), drop(jax.random.PRNGKey(1)))
    assert not np.array_equal(drop(jax.random.key(1)), drop(jax.random.key(2)))


def test_explain(platform):
    arrays = jax.tree.map(jnp.asarray, qkv())
    explanation = explain(**arrays, causal=True, dropout_p=0.1, rng_state=jax.random.key(0))
    assert explanation.backend == ("cpu" if platform == "cpu" else "tile")
    assert [v.backend for v in explanation.verdicts if v.state == "chosen"] == [explanation.backend]
    assert explain(**arrays, backend="hopper").backend is None


def test_explain_needs_only_shapes():
    shapes = jax.eval_shape(qkv)
    assert explain(**shapes).kernel == explain(**jax.tree.map(jnp.asarray, qkv())).kernel


def test_a_named_back_end_runs_or_fails(platform, monkeypatch):
    with pytest.raises(regard.Unsupported, match="hopper"):
        attention(**qkv(), backend="hopper")
    attention(**qkv())
    monkeypatch.setenv("REGARD_BACKEND", "hopper")
    with pytest.raises(regard.Unsupported, match="hopper"):
        attention(**qkv())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": [1.0]}, TypeError, "q has type list"),
        ({"k": None}, TypeError, "k has type NoneType"),
        ({"k": normal(2, 23, 2, 16, dtype=jnp.float16)}, TypeError, "k is float16"),
        ({"v": normal(2, 22, 2, 16)}, ValueError, "v has shape"),
        ({"q": normal(19, 4, 16)}, ValueError, "q has shape"),
        ({"bias": normal(3, 19, 23)}, ValueError, "bias has shape"),
        ({"scale": normal()}, TypeError, "scale is"),
        ({"window": (-1, 0)}, ValueError, "window"),
        ({"dropout_p": 0.1}, ValueError, "rng_state"),
        ({"dropout_p": 0.1, "rng_state": normal(2)}, TypeError, "rng_state is"),
        ({"is_causal": True}, TypeError, "is_causal"),
        ({"mask": np.ones(23, np.float32)}, TypeError, "mask is float32.* 0s and 1s"),
        ({"seqlens_kv": np.array([2**32 + 1, 1])}, ValueError, "seqlens_kv holds 4294967297"),
        (LARGE_IDS, ValueError, "segment_ids_q holds 4294967297"),
    ],
)
def test_bad_input_is_refused_while_tracing(change, error, words):
    with pytest.raises(error, match=words):
        jax.make_jaxpr(lambda: attention(**qkv() | change))()


def test_ids_beyond_32_bits_stay_apart_in_64_bit_mode(platform):
    small = {name: np.minimum(ids, 2) for name, ids in LARGE_IDS.items()}
    with jax.enable_x64():
        np.testing.assert_array_equal(
            attention(**qkv(keys=19), **LARGE_IDS), attention(**qkv(keys=19), **small)
        )


def test_the_signature_shows_every_option():
    ours, of_torch = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (attention, regard.torch.attention)
    )
    functional = [parameter for parameter in of_torch if parameter[0] not in ("out", "work_list")]
    assert ours == [*functional, ("dropout_rate", inspect.Parameter.KEYWORD_ONLY, None)]


def test_bad_indices_fail_when_the_call_runs():
    lengths = jax.device_put(np.array([1, 24]), jax.devices("cpu")[0])
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"seqlens_kv\[1\] is 24"):
        attention(**qkv(), seqlens_kv=lengths).block_until_ready()


@pytest.mark.parametrize("target", ["cuda", "rocm"])
def test_each_gpu_platform_asks_for_its_own_back_ends(target):
    exporting = jax.export.export(jax.jit(partial(attention, backend="cpu")), platforms=[target])
    with pytest.raises(regard.Unsupported, match={"cuda": "(?i)cuda", "rocm": "(?i)hip"}[target]):
        exporting(**qkv())


def test_the_handler_declares_the_abi_of_this_jaxlib():
    here = Path(__file__).parent
    includes = ["-I", here.parents[1] / "python/xla", "-isystem", jax.ffi.include_dir()]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", "-fsyntax-only", *includes, here / "xla_layout.cpp"], check=True)


@pytest.mark.parametrize("captured", [False, True], ids=["launched", "in a command buffer"])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_bad_length_on_a_gpu_gives_nan_and_then_one_error(platform, captured):
    commands = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL" if captured else ""}
    run = jax.jit(
        lambda arrays, lengths: attention(**arrays, seqlens_kv=lengths),
        compiler_options=commands | {"xla_gpu_graph_min_graph_size": 1},
    )
    arrays, good, bad = jax.device_put((qkv(dtype=jnp.bfloat16), np.int32([9, 23]), np.int32([9, 24])))
    expected = [np.asarray(run(arrays, good), np.float32) for _ in range(3)][-1]
    out = np.asarray(run(arrays, bad), np.float32)
    np.testing.assert_array_equal(out[0], expected[0])
    assert np.isnan(out[1]).all()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="seqlens_kv"):
        run(arrays, good).block_until_ready()
    np.testing.assert_array_equal(np.asarray(run(arrays, good), np.float32), expected)
