"""What the cpu back end promises beyond right results."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from support import assert_same, qkv, with_gradients

import regard
from bench.measure import memory
from bench.measure.process import in_new_process
from regard.torch import attention, explain

SEGMENTS = torch.arange(700)[None] // 260 + 1
SHUFFLED = torch.arange(700)[None] * 331 % 700
# Of 700 tokens, each block sees the first and its own, which has a mask.
BLOCKS = {
    "block_indices": torch.tensor([[[[0, -1]] + [[0, row] for row in range(1, 6)]]]),
    "block_mask_indices": torch.tensor([[[[0, -1]] + [[-1, 0]] * 5]]),
    "block_masks": torch.ones(1, 128, 128, dtype=torch.bool).tril(),
}
CALLS = {
    "one head": ({"batch": 1, "heads": 1, "queries": 1100}, None, {"causal": True}),
    "many heads": ({"batch": 5, "heads": 8, "kv_heads": 4, "queries": 150}, None, {}),
    "decode": ({"heads": 8, "kv_heads": 2, "queries": 1, "keys": 5000}, None, {}),
    "few queries": ({"batch": 1, "heads": 2, "queries": 40, "keys": 5000}, (1, 2, 40, 5000), {}),
    "bias of all heads": ({"kv_heads": 2, "queries": 400}, (1, 1, 400, 400), {"softcap": 5.0}),
    "bias by key": ({"kv_heads": 1, "queries": 400}, (2, 1, 1, 400), {"window": (150, 30)}),
    "uneven lengths": ({"queries": 600}, (1, 4, 600, 1), {"seqlens_q": torch.tensor([600, 33])}),
    "positions in a window": (
        {"batch": 1, "heads": 2, "queries": 700},
        None,
        {"segment_ids_q": SEGMENTS, "segment_ids_kv": SEGMENTS, "window": (32, 0)}
        | {"segment_pos_q": SHUFFLED, "segment_pos_kv": SHUFFLED},
    ),
    "few keys shown": ({"queries": 700}, None, {"mask": SHUFFLED % 250 == 0}),
    "listed blocks": ({"batch": 1, "heads": 2, "kv_heads": 1, "queries": 700}, None, BLOCKS),
    "segments and dropout": (
        {"batch": 1, "heads": 2, "queries": 700},
        None,
        {"segment_ids_q": SEGMENTS, "segment_ids_kv": SEGMENTS}
        | {"dropout_p": 0.2, "rng_state": torch.tensor([1, 2])},
    ),
}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("sizes", "bias_shape", "options"), CALLS.values(), ids=CALLS)
def test_the_thread_count_changes_no_bit(sizes, bias_shape, options, dtype, set_threads):
    inputs = [*qkv("cpu", dtype, dim=40, **sizes), torch.randn(sizes.get("heads", 4))]
    inputs += [torch.randn(bias_shape)] if bias_shape else []

    def attend(q, k, v, sinks, bias=None):
        return attention(q, k, v, sinks=sinks, bias=bias, backend="cpu", **options)

    def on(threads):
        set_threads(threads)
        return with_gradients(attend, *inputs)

    alone = on(1)
    assert_same(on(2), alone)
    assert_same(on(5), alone)


@pytest.mark.parametrize("blocks", [{}, BLOCKS], ids=["dense", "listed blocks"])
@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (3, 8)])
def test_the_thread_count_changes_no_bit_of_a_learned_table(batch, heads, blocks, set_threads):
    inputs = [*qkv("cpu", batch=batch, heads=heads, queries=700), torch.randn(1, 1, 1399), torch.randn(1100)]
    gate = "score; query; key; add 1 2; load_float 3; multiply 0 4"

    def attend(q, k, v, relative_bias, floats):
        terms = {"relative_bias": relative_bias, "score_function": gate, "score_floats": floats}
        return attention(q, k, v, backend="cpu", **terms, **blocks)

    def on(threads):
        set_threads(threads)
        return with_gradients(attend, *inputs)

    alone = on(1)
    assert all(result.any() for result in alone)
    assert_same(on(2), alone)
    assert_same(on(5), alone)


FORKING = """
import os, signal
import numpy as np
import torch

q = np.random.default_rng(0).standard_normal((1, 256, 2, 64), dtype=np.float32)

def attend():
    import regard
    return [regard.forward(q, q, q, backend=name).out.tobytes() for name in ("cpu", "reference")]

def in_child(work):
    reader, writer = os.pipe()
    if os.fork() == 0:
        signal.alarm(60)
        with open(writer, "wb") as pipe:
            pipe.write(b"".join(work()))
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        return [pipe.read()]

{before}
from_child = in_child(lambda: attend() + in_child(attend))
assert from_child == [b"".join(attend() * 2)]
"""
PYTORCHS_THREADS = "torch.ones(1 << 20).exp()"


@pytest.mark.parametrize(
    "before",
    ["attend()", f"import regard; regard.backends(); {PYTORCHS_THREADS}", PYTORCHS_THREADS],
    ids=["after a call", "after PyTorch's threads", "imported in the child"],
)
def test_children_and_grandchildren_of_a_fork_get_the_same_bits(before, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    subprocess.run([sys.executable, "-c", FORKING.format(before=before)], check=True)


def test_memory_is_linear_in_the_tokens():
    long_causal = partial(memory.causal, 32768, 2, 64, torch.bfloat16, "cpu")
    measured = in_new_process(partial(memory.extra_memory, long_causal))
    assert measured["backend"] == "cpu"
    assert 0 < measured["extra bytes"] < 150e6


def test_the_environment_caps_the_instruction_set(monkeypatch):
    monkeypatch.setenv("REGARD_CPU_ISA", "baseline")
    assert explain(*qkv("cpu")).kernel == "baseline forward"


def test_an_unknown_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("REGARD_CPU_ISA", "avx3")
    with pytest.raises(regard.Unsupported, match=r"REGARD_CPU_ISA must be one of .*avx2"):
        attention(*qkv("cpu"))
