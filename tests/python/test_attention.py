"""`regard.torch.attention` in eager mode: values worked by hand, memory order, and bad input."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from accuracy import assert_accurate, check_attention
from support import FLOATS, Recorder, assert_same, lazily_negated, qkv, with_gradients

import regard
from regard.torch import attention, explain


def weights(device, queries, keys, **options):
    """With equal scores and the identity for v, out shows who sees whom."""
    q, k = torch.zeros(1, queries, 1, 8, device=device), torch.zeros(1, keys, 1, 8, device=device)
    return attention(q, k, torch.eye(keys, device=device)[None, :, None], **options)[0, :, 0].tolist()


def test_a_window_includes_both_ends(device):
    assert weights(device, 6, 6, window=(3, 0))[5] == [0, 0, 0.25, 0.25, 0.25, 0.25]


def test_causal_ends_at_the_bottom_right_by_default(device):
    assert weights(device, 3, 2, causal=True) == [[0, 0], [1, 0], [0.5, 0.5]]
    assert weights(device, 3, 2, causal=True, align="top_left") == [[1, 0], [0.5, 0.5], [0.5, 0.5]]


def test_positions_count_within_a_segment(device):
    ids_q, ids_kv = (torch.tensor([ids], device=device) for ids in ([1, 1, 2, 2], [1, 1, 1, 2, 2]))
    seen = weights(device, 4, 5, causal=True, align="top_left", segment_ids_q=ids_q, segment_ids_kv=ids_kv)
    assert seen[2] == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("side", [2**31 - 1, 2**63, 2**64])
def test_a_huge_window_does_not_wrap_around(device, side):
    assert weights(device, 8, 2, window=(1, side)) == [[0.5, 0.5]] * 8


@pytest.mark.parametrize(
    ("dtype", "low"), [(torch.float32, -1e9), (torch.bfloat16, -(2**27)), (torch.float16, -65504)]
)
def test_a_row_of_huge_bias_is_no_mask(device, dtype, low):
    q, k, v = qkv(device, dtype)
    bias = torch.randn(19, 19, dtype=dtype, device=device)
    bias[3] = low
    check_attention(q=q, k=k, v=v, bias=bias)


@pytest.mark.parametrize("size", ["batch", "queries", "keys"])
def test_any_size_may_be_zero(device, size):
    inputs = qkv(device, **{size: 0})
    out, *gradients = with_gradients(attention, *inputs)
    assert_same([out, *gradients], [torch.zeros_like(tensor) for tensor in (inputs[0], *inputs)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_rule_rejects_a_slightly_wrong_result(dtype):
    q, k, v = qkv("cpu", dtype)
    wrong = attention(q, k, v, scale=0.25 * (1 + 32 * torch.finfo(dtype).eps))
    with pytest.raises(AssertionError, match="allowed error"):
        assert_accurate({"out": wrong}, {"q": q, "k": k, "v": v})


@pytest.mark.parametrize("order", ["bshd", "bhsd", "sbhd", "hsbd"])
def test_results_are_dense_in_their_inputs_memory_order(device, order):
    def stored(tensor, gap):
        spaced = torch.einsum(f"bshd->{order}", tensor).repeat(1, 1, 1, gap).contiguous()
        return torch.einsum(f"{order}->bshd", spaced[..., : tensor.shape[-1]])

    inputs = qkv(device)
    results = with_gradients(attention, *(stored(tensor, gap=2) for tensor in inputs))
    assert {result.stride() for result in results} == {stored(inputs[0], gap=1).stride()}


def test_the_same_shapes_may_return_with_other_strides_and_alignment(device):
    q, k, v = qkv(device, torch.bfloat16, dim=64)
    unaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
    for changed in ({}, {"q": unaligned}, {"k": k[:, :, :1].expand_as(k)}, {"v": v.mT.contiguous().mT}):
        check_attention(**{"q": q, "k": k, "v": v} | changed)


def test_lazily_negated_views_and_zero_tensors_have_their_values(device):
    q, k, v = qkv(device)
    assert_same(attention(q, k, lazily_negated(v)), attention(q, k, v))
    zeros = torch._efficientzerotensor(k.shape, device=device)
    torch.testing.assert_close(attention(q, zeros, v), v.mean(1, keepdim=True).expand_as(q))
    out = attention(q.requires_grad_(), k, v)
    plain, negated = (torch.autograd.grad(out, q, dout, retain_graph=True) for dout in (v, lazily_negated(v)))
    torch.testing.assert_close(negated, plain)


def test_a_tensor_whose_memory_was_freed_is_refused(device):
    q, k, v = qkv(device)
    attention(q, k, v)
    v.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"^v |not allocated"):
        attention(q, k, v)


def test_results_are_ordinary_tensors(device):
    out = attention(*qkv(device))
    assert not out._is_view()
    assert out.resize_(2, *out.shape).untyped_storage().nbytes() == out.nbytes


def test_what_is_refused_does_not_depend_on_earlier_calls():
    inputs = qkv("cpu")
    attention(*inputs, window=(3, 0), causal=True)
    with pytest.raises(TypeError, match=r"window_left is 3\.0"):
        attention(*inputs, window=(3.0, 0), causal=True)
    with pytest.raises(TypeError, match=r"causal is 1\.0"):
        attention(*inputs, window=(3, 0), causal=1.0)


def test_numpys_scalars_are_numbers():
    inputs = qkv("cpu")
    out = attention(*inputs, window=(np.int32(3), None), scale=np.float32(0.5), causal=np.True_)
    assert_same(out, attention(*inputs, window=(3, None), scale=0.5, causal=True))


def test_threads_may_evict_each_others_plans():
    q, k, v = qkv("cpu", batch=1, queries=1, keys=1500, heads=1, dim=4)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda keys: attention(0 * q, k[:, :keys], v[:, :keys]), range(1, 1501)))
    torch.testing.assert_close(torch.cat(outs, 1), v.cumsum(1) / torch.arange(1, 1501)[:, None, None])


def test_the_profiler_names_attention(device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attention(*qkv(device))
        with_gradients(attention, *qkv(device))
    names = [event.name for event in profile.events()]
    assert (names.count("regard::attention"), names.count("regard::attention_backward")) == (2, 1)


def test_threads_may_share_a_cached_call(device):
    inputs = [qkv(device) for _ in range(4)]
    expected = [attention(*tensors) for tensors in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda tensors: attention(*tensors), inputs * 25)), expected * 25)


def test_the_back_end_in_the_environment_is_read_on_each_call(monkeypatch):
    q, k, v = qkv("cpu", queries=200)
    monkeypatch.setenv("REGARD_BACKEND", "reference")
    assert_same(attention(q, k, v), attention(q, k, v, backend="reference"))
    monkeypatch.setenv("REGARD_BACKEND", "hopper")
    with pytest.raises(regard.Unsupported, match="hopper"):
        attention(q, k, v)


def test_explain_gives_every_back_ends_verdict():
    explanation = explain(*qkv("cpu"), causal=True, backend="reference")
    assert [verdict.backend for verdict in explanation.verdicts] == [b.name for b in regard.backends()]
    assert [verdict.backend for verdict in explanation.verdicts if verdict.state == "chosen"] == ["reference"]
    assert (explanation.backend, explanation.copies) == ("reference", ())
    assert str(explanation).startswith(f"reference: {explanation.kernel}\nback end ")


def test_a_named_back_end_never_falls_back():
    assert explain(*qkv("cpu"), backend="hopper").backend is None
    with pytest.raises(regard.Unsupported, match="hopper"):
        attention(*qkv("cpu"), backend="hopper")


def through_the_dispatcher(**call):
    """As compiled and exported calls go."""
    with Recorder():
        return attention(**call)


BAD_INPUT = [
    ({"q": None}, TypeError, "q has type NoneType"),
    ({"q": [1.0], "dropout_p": 0.1}, TypeError, "q has type list"),
    ({"q": torch.zeros(19, 16)}, ValueError, r"q has shape \[19, 16\]"),
    ({"q": torch.zeros(2, 19, 4, 16, dtype=torch.float64)}, TypeError, "q has type float64"),
    ({"k": torch.zeros(2, 19, 4, 16, dtype=torch.float16)}, TypeError, "k .*float16"),
    ({"k": torch.zeros(2, 19, 3, 16), "v": torch.zeros(2, 19, 3, 16)}, ValueError, "3 heads"),
    ({"v": torch.zeros(2, 20, 4, 16)}, ValueError, r"v .*\[2, 20, 4, 16\]"),
    ({"v": torch.zeros(())}, ValueError, r"v has shape \[\]"),
    ({"bias": torch.zeros(1, 1, 1, 1, 19)}, ValueError, "bias has 5 axes"),
    ({"bias": torch.zeros(19, device="meta")}, ValueError, "bias is on meta"),
    ({"mask": torch.zeros(19)}, TypeError, "mask .*float32"),
    ({"bias": torch.zeros(19).to_sparse()}, TypeError, "bias must be a dense tensor"),
    ({"seqlens_kv": [19, 19]}, TypeError, "seqlens_kv has type list"),
    ({"seqlens_kv": torch.tensor([19, 20])}, ValueError, r"seqlens_kv\[1\] is 20"),
    ({"seqlens_kv": torch.tensor([19, 9]), "causal": True}, ValueError, "align"),
    ({"layout": "bsdh"}, ValueError, "layout is 'bsdh'"),
    ({"align": "top"}, ValueError, "align is 'top'"),
    ({"window": 3}, TypeError, "window is 3"),
    ({"window": (-1, 0)}, ValueError, "window.* -1"),
    ({"window": (1.5, 0)}, TypeError, "window_left is 1.5"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale is tensor"),
    ({"scale": [0.5]}, TypeError, r"scale is \[0.5\]"),
    ({"scale": math.nan}, ValueError, "scale is nan"),
    ({"softcap": 0}, ValueError, "softcap is 0"),
    ({"causal": "no"}, TypeError, "causal is 'no'"),
    ({"causal": None}, TypeError, "causal is None"),
    ({"max_seqlen_q": torch.tensor(19)}, TypeError, "max_seqlen_q is tensor"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ({"backend": "fastest"}, ValueError, "fastest"),
    ({"backend": 0}, TypeError, "backend is 0"),
]


@pytest.mark.parametrize("function", [attention, explain, through_the_dispatcher])
@pytest.mark.parametrize(("change", "error", "message"), BAD_INPUT, ids=[case[2] for case in BAD_INPUT])
def test_bad_input_is_refused_by_name(function, change, error, message):
    call = dict(zip("qkv", qkv("cpu"), strict=True)) | change
    if function is explain and message.startswith(r"seqlens_kv\["):
        assert explain(**call).verdicts, "explain reads no data"
        return
    with pytest.raises(error, match=message):
        function(**call)
