"""`regard.flash_attn`'s functions for training, against the oracle under FlashAttention's conventions."""

import inspect
import math

import pytest
import torch
from accuracy import assert_accurate
from support import assert_same, fixed_dout, qkv, with_gradients

from regard import flash_attn as fa

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
VARLEN = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {VARLEN}, {TAIL}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {VARLEN}, {TAIL}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_flash_attentions(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.4}, {"causal": True, "scale": 0.4}),
        ({"window_size": (-1, 0)}, {"causal": True}),
        ({"window_size": (3, -1), "softcap": 5.0}, {"window": (3, None), "softcap": 5.0}),
        ({"window_size": (3, 2), "causal": True}, {"window": (3, 0)}),
        ({"softcap": -1.0}, {}),
    ],
)
@pytest.mark.parametrize("form", ["", "_kvpacked", "_qkvpacked"])
@pytest.mark.parametrize("varlen", [False, True])
def test_each_function_meets_the_rule(device, varlen, form, theirs, ours):
    square = form == "_qkvpacked"
    inputs = qkv(device, torch.bfloat16, keys=19 if square else 26, kv_heads=4 if square else 2)
    slopes, packing = torch.rand(4, device=device), ()
    call = ours | {"alibi_slopes": slopes, "align": "bottom_right"}
    if varlen:
        inputs = [tensor.flatten(0, 1) for tensor in inputs]
        starts = [torch.tensor([0, 7, len(t)], dtype=torch.int32, device=device) for t in inputs[:2]]
        packing = (starts[0], 31) if square else (*starts, 31, starts[1].diff().max())
        call |= {"layout": "thd", "cu_seqlens_q": starts[0], "cu_seqlens_kv": starts[1]}

    def run(q, k, v):
        tensors = {"": (q, k, v), "_kvpacked": (q, torch.stack([k, v], -3))}.get(form)
        function = getattr(fa, f"flash_attn{'_varlen' * varlen}{form}_func")
        return function(*tensors or [torch.stack([q, k, v], -3)], *packing, alibi_slopes=slopes, **theirs)

    results = dict(zip(("out", "dq", "dk", "dv"), with_gradients(run, *inputs), strict=True))
    assert_accurate(results, call | dict(zip("qkv", inputs, strict=True)), fixed_dout(results["out"]))


def test_numbers_may_be_tensors(device):
    q, k, v = qkv(device)
    numbers = {"softmax_scale": 0.5, "causal": True, "window_size": (3, -1), "softcap": 4.0}

    def results(convert):
        torch.manual_seed(1)
        options = {name: convert(value) for name, value in numbers.items()}
        dropped = fa.flash_attn_func(q, k, v, convert(0.25), **options, deterministic=convert(True))
        return dropped, fa.flash_attn_with_kvcache(q, k, v, **options, num_splits=convert(2))

    assert_same(results(torch.tensor), results(lambda value: value))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("softmax_scale", torch.tensor(0.5, requires_grad=True)),
        ("softmax_scale", torch.ones(4)),
        ("softcap", torch.ones(4)),
        ("window_size", torch.tensor([0.5, 2])),
        ("window_size", (1, 2, 3)),
        ("alibi_slopes", [0.5] * 4),
    ],
)
def test_what_it_cannot_honour_is_named(name, value):
    with pytest.raises(TypeError, match=name):
        fa.flash_attn_func(*qkv("cpu"), **{name: value})


def test_autocast_converts_nothing(device):
    inputs = qkv(device, torch.float16)
    expected = fa.flash_attn_func(*inputs)
    with torch.autocast(device, torch.bfloat16):
        assert_same(fa.flash_attn_func(*inputs), expected)
        assert_same(torch.compile(fa.flash_attn_func, backend="eager", fullgraph=True)(*inputs), expected)


def test_learned_slopes_are_an_error(device):
    slopes = torch.rand(4, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        fa.flash_attn_func(*qkv(device, grad=True), alibi_slopes=slopes).sum().backward()


def test_a_query_that_sees_nothing_has_an_infinite_lse(device):
    out, lse, weights = fa.flash_attn_func(
        *qkv(device, queries=5, keys=2), causal=True, return_attn_probs=True
    )
    assert not out[:, :3].any()
    assert (lse[..., :3] == math.inf).all()
    assert lse[..., 3:].isfinite().all()
    assert weights.numel() == 0


def test_attn_probs_show_what_was_dropped(device):
    q, k, v = qkv(device, keys=530)
    out, _, weights = fa.flash_attn_func(q, k, v, dropout_p=0.25, return_attn_probs=True)
    torch.testing.assert_close(weights.abs().sum(-1), torch.ones(2, 4, 19, device=device))
    torch.testing.assert_close(torch.einsum("bhij,bjhd->bihd", weights.clamp(min=0) / 0.75, v), out)


def test_attn_probs_of_packed_sequences(device):
    q, k, v = (tensor[0] for tensor in qkv(device))
    starts = torch.tensor([0, 7, 19], device=device)
    out, _, weights = fa.flash_attn_varlen_func(q, k, v, starts, starts, 12, 12, 0.25, return_attn_probs=True)
    kept = weights.clamp(min=0) / 0.75
    assert not weights[0, :, 7:].any()
    torch.testing.assert_close(torch.einsum("hij,jhd->ihd", kept[0, :, :7, :7], v[:7]), out[:7])
    torch.testing.assert_close(torch.einsum("hij,jhd->ihd", kept[1], v[7:]), out[7:])


def test_attn_probs_of_a_block_table(device):
    q, k, v = qkv(device, queries=3, keys=8)
    table, starts = torch.tensor([[1, 0]], device=device), torch.tensor([[0, 3], [0, 16]], device=device)
    out, _, weights = fa.flash_attn_varlen_func(
        q[0], k, v, *starts, 3, 16, 0.25, return_attn_probs=True, block_table=table
    )
    kept = weights[0].clamp(min=0) / 0.75
    torch.testing.assert_close(torch.einsum("hij,jhd->ihd", kept, v.flip(0).flatten(0, 1)), out)


def test_varlen_reads_a_block_table(device):
    q, k, v = qkv(device, batch=4, queries=3, keys=8)
    table = torch.tensor([[2, 0], [3, 1]], dtype=torch.int32, device=device)
    starts_q, starts_k = torch.tensor([[0, 5, 12], [0, 11, 27]], dtype=torch.int32, device=device)
    q = q.flatten(0, 1)
    out = fa.flash_attn_varlen_func(q, k, v, starts_q, starts_k, 7, 16, causal=True, block_table=table)
    call = {"layout": "thd", "cu_seqlens_q": starts_q, "page_table": table, "seqlens_kv": starts_k.diff()}
    assert_accurate({"out": out}, {"q": q, "k": k, "v": v, "causal": True} | call)


def test_a_packed_tensor_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"qkv has shape \[2, 5, 2, 4, 8\]"):
        fa.flash_attn_qkvpacked_func(torch.zeros(2, 5, 2, 4, 8))
