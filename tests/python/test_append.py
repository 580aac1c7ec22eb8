"""`append`, against plain indexing."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, Recorder, assert_same

import regard
from regard.torch import append, attention

E4M3 = torch.float8_e4m3fn
BATCH, HEADS, DIM, PAGE, PAGES = 3, 2, 24, 4, 3
LENGTHS = (5, 0, 8)


def rotated(x, positions, cos, sin, interleaved):
    """[tokens, heads, dim], in float64."""
    x, pairs = x.double(), cos.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (
        torch.complex(x[..., first], x[..., second])
        * torch.complex(cos.double(), sin.double())[positions, None]
    )
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def assert_rounded(actual, expected):
    """To nearest, but for float32's own error on the way."""
    info = torch.finfo(actual.dtype)
    expected = expected.clamp(info.min, info.max)
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=info.eps / 2, atol=info.tiny * info.eps / 2 + 1e-5
    )


def on(device, call):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in call.items()}


def with_rotary(one_of, dtype, needs_positions):
    angles = torch.randn(20, one_of(12, 5)).to(one_of(dtype, torch.float32))
    call = {
        "cos": angles.cos(),
        "sin": angles.sin(),
        "interleaved": one_of(False, True),
        "q_step": one_of(1, 0),
    }
    return call | ({"positions": torch.tensor([1, 9, 4])} if needs_positions or one_of(False, True) else {})


def chooser(data):
    return lambda *choices: data.draw(st.sampled_from(choices))


@settings(max_examples=80)
@given(data=st.data())
def test_new_tokens_go_to_their_places_and_nothing_else_changes(device, data):
    one_of = chooser(data)
    dtype, layout, form = (
        one_of(*FLOATS),
        one_of("bshd", "bhsd", "sbhd", "thd"),
        one_of("dense", "pages", "slots"),
    )
    counts = one_of((2, 0, 4), (1, 1, 1)) if layout == "thd" else (one_of(1, 3),) * BATCH
    index_type, cache_type = one_of(torch.int32, torch.int64), one_of(dtype, E4M3)
    sequences = torch.repeat_interleave(torch.tensor(counts))
    steps = torch.cat([torch.arange(count) for count in counts])
    lengths = torch.tensor(LENGTHS, dtype=index_type)
    places = lengths[sequences] + steps
    table = (
        torch.randperm(BATCH * PAGES).view(BATCH, PAGES)
        if form != "dense"
        else torch.arange(BATCH * PAGES).view(BATCH, PAGES)
    )
    slots = table[sequences, places // PAGE] * PAGE + places % PAGE

    def laid_out(tokens):
        return (
            tokens if layout == "thd" else torch.einsum(f"bshd->{layout}", tokens.unflatten(0, (BATCH, -1)))
        )

    def as_cache(pool):
        dense = pool.view(BATCH, -1, *pool.shape[1:]) if layout == "thd" else laid_out(pool)
        return dense if form == "dense" else pool.view(-1, PAGE, *pool.shape[1:])

    new = {
        "q": torch.randn(len(steps), 4, DIM),
        "k": torch.randn(len(steps), HEADS, DIM),
        "v": torch.randn(len(steps), HEADS, 7),
    }
    new = {name: tensor.to(dtype) for name, tensor in new.items()}
    expected = {name: tensor.double() for name, tensor in new.items()}
    call = {"layout": layout, "k": laid_out(new["k"]), "v": laid_out(new["v"])}
    if layout == "thd" and (max(counts) > 1 or one_of(False, True)):
        call["cu_seqlens"] = torch.tensor([0, *counts]).cumsum(0).to(index_type)
    if form == "slots":
        slots[0] = -1
        call["slots"] = slots.to(index_type) if layout == "thd" else slots.view(BATCH, -1)
    else:
        call |= {"seqlens_kv": lengths} | ({"page_table": table.to(index_type)} if form == "pages" else {})
    if one_of(True, False):
        call |= with_rotary(one_of, dtype, needs_positions=form == "slots") | {"q": laid_out(new["q"])}
        firsts, rotary = (
            call.get("positions", lengths)[sequences],
            (call["cos"], call["sin"], call["interleaved"]),
        )
        expected["k"] = rotated(new["k"], firsts + steps, *rotary)
        expected["q"] = rotated(new["q"], firsts + steps * call["q_step"], *rotary)
    if cache_type == E4M3:
        call |= {"k_descale": torch.rand(BATCH, HEADS) + 0.5, "v_descale": torch.tensor(2.0**-9)}
        expected["k"] /= call["k_descale"][sequences, :, None]
        expected["v"] /= call["v_descale"]

    before = {name: torch.randn(BATCH * PAGES * PAGE, *new[name].shape[1:]).to(cache_type) for name in "kv"}
    pools = {name: pool.to(device, copy=True) for name, pool in before.items()}
    q, new_lengths = append(**on(device, call), k_cache=as_cache(pools["k"]), v_cache=as_cache(pools["v"]))
    for name, pool in pools.items():
        assert_rounded(
            pool, before[name].double().index_put((slots[slots >= 0],), expected[name][slots >= 0])
        )
    assert (q is None, new_lengths is None) == ("q" not in call, form == "slots")
    if q is not None:
        assert_rounded(q, laid_out(expected["q"]))
    if new_lengths is not None:
        assert_same(new_lengths.cpu(), lengths + torch.tensor(counts, dtype=index_type))


def test_rounding_to_e4m3_is_to_nearest_even_and_saturates(device):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).view(1, 1, 128, 512)
    cache = torch.zeros(values.shape, device=device).to(E4M3)
    append(values.to(device), None, cache, None, seqlens_kv=torch.zeros(1, dtype=torch.int32, device=device))
    assert_same(cache.cpu().float(), values.float().clamp(-448, 448).to(E4M3).float(), equal_nan=True)


def a_step(device):
    q, k, v = torch.randn(3, BATCH, 2, HEADS, DIM)
    k_cache, v_cache = torch.randn(2, BATCH * PAGES, PAGE, HEADS, DIM)
    angles = torch.randn(PAGES * PAGE, DIM // 2)
    call = {
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "q": q,
        "cos": angles.cos(),
        "sin": angles.sin(),
    }
    pages = {
        "page_table": torch.arange(BATCH * PAGES).view(BATCH, PAGES),
        "seqlens_kv": torch.tensor(LENGTHS),
    }
    return on(device, call | pages | {"positions": torch.tensor(LENGTHS)})


def serve(call):
    q, lengths = append(**call)
    return attention(
        q, call["k_cache"], call["v_cache"], page_table=call["page_table"], seqlens_kv=lengths, causal=True
    )


def copied(call):
    return {name: tensor.clone() for name, tensor in call.items()}


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [("seqlens_kv", 1, 11), ("seqlens_kv", 1, -1), ("page_table", (1, 0), 9), ("positions", 1, 11)],
)
def test_a_bad_index_overwrites_nothing(device, name, place, value):
    before = a_step(device)
    call, sound = copied(before), copied(before)
    expected = serve(sound)
    call[name][place] = value
    if device == "cpu":
        with pytest.raises(ValueError, match=f"{name}.* holds {value} for sequence 1"):
            serve(call)
        assert_same(call["k_cache"], before["k_cache"])
        return
    torch.cuda._sleep(200_000_000)  # so that attention is queued before the append reports
    out = serve(call)
    assert out[1].isnan().all()
    assert_same(out[::2], expected[::2])
    sound["k_cache"][PAGES : 2 * PAGES] = before["k_cache"][PAGES : 2 * PAGES]
    assert_same(call["k_cache"], sound["k_cache"])
    with pytest.raises(ValueError, match="an earlier call"):
        regard.raise_pending_error()


def test_a_bad_slot_or_offset_is_named(device, monkeypatch):
    monkeypatch.setenv("REGARD_CHECK", "1")
    k, cache = torch.randn(3, 1, 8, device=device), torch.zeros(2, 4, 1, 8, device=device)
    with pytest.raises(ValueError, match="slots holds 8"):
        append(k, None, cache, None, layout="thd", slots=torch.tensor([-1, 8, -1], device=device))
    offsets, lengths = torch.tensor([0, 0, 4], device=device), torch.tensor([0, 0], device=device)
    with pytest.raises(ValueError, match="cu_seqlens holds 4"):
        append(k, None, cache, None, layout="thd", cu_seqlens=offsets, seqlens_kv=lengths)
    assert not cache.any()


@pytest.mark.parametrize("wrap", [nullcontext, Recorder], ids=["eager", "operator"])
@pytest.mark.parametrize("first", [3, 1], ids=["in place", "shifted"])
def test_new_tokens_may_be_views_of_the_caches(device, first, wrap):
    caches, angles = torch.randn(2, 1, 8, HEADS, DIM, device=device), torch.randn(8, DIM // 2)
    call = on(device, {"seqlens_kv": torch.tensor([3]), "cos": angles.cos(), "sin": angles.sin()})
    k, v = caches[:, :, first : first + 4]
    expected = caches.clone()
    expected_q, _ = append(k.clone(), v.clone(), *expected, q=k.clone(), **call)
    with wrap():
        q, _ = append(k, v, *caches, q=k, **call)
    assert_same((q, caches), (expected_q, expected))


def test_what_is_only_read_may_be_lazily_negated(device):
    call = a_step(device)
    plain = copied(call)
    negated = {name: torch._neg_view(-tensor) for name, tensor in call.items() if "cache" not in name}
    assert_same(append(**call | negated), append(**plain))
    assert_same(call, plain)


def test_packed_queries_that_no_sequence_covers_are_zero(device):
    k, cache = torch.randn(4, 1, 8, device=device), torch.zeros(1, 4, 1, 8, device=device)
    call = {
        "cu_seqlens": torch.tensor([1, 3]),
        "seqlens_kv": torch.tensor([0]),
        "cos": torch.ones(4, 4),
        "sin": torch.zeros(4, 4),
    }
    q, _ = append(k, None, cache, None, layout="thd", q=k, **on(device, call))
    assert_same(q, k * torch.tensor([0, 1, 1, 0], device=device)[:, None, None])
    assert_same(cache[0], torch.cat([k[1:3], 0 * k[:2]]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"k_descale": torch.ones(())}, ValueError, "k_descale is given"),
        (
            lambda c: {"k_cache": c["k_cache"].to(E4M3), "k_descale": torch.ones(5)},
            ValueError,
            "k_descale has shape",
        ),
        (
            lambda c: {"k_cache": c["k_cache"].to(torch.float8_e5m2)},
            TypeError,
            "k_cache has type float8_e5m2",
        ),
        (lambda c: {"v_cache": c["v_cache"].half()}, TypeError, "v_cache is float16"),
        (lambda c: {"v_cache": c["v_cache"][1:]}, ValueError, "v_cache has shape"),
        (lambda c: {"v_cache": torch._neg_view(c["v_cache"])}, ValueError, "v_cache is a lazily negated"),
        (lambda c: {"v": None}, ValueError, "v_cache needs v"),
        (lambda c: {"k": c["k"].requires_grad_()}, ValueError, "k requires a gradient"),
        (lambda c: {"slots": torch.zeros(BATCH, 2).long()}, ValueError, "one of seqlens_kv and slots"),
        (lambda c: {"cos": torch.ones(12, 13), "sin": torch.ones(12, 13)}, ValueError, "cos has shape"),
        (lambda c: {"cos": None, "sin": None}, ValueError, "q needs cos"),
        (lambda c: {"cos": c["cos"].to("meta")}, ValueError, "cos is on meta and k on cpu"),
        (lambda c: {"k": c["k"].to_sparse()}, TypeError, "k must be a dense tensor"),
        (lambda c: {"seqlens_kv": 3}, TypeError, "seqlens_kv has type int"),
    ],
)
def test_bad_input_is_named(change, error, message):
    call = a_step("cpu")
    with pytest.raises(error, match=message):
        append(**call | change(call))


def test_under_the_compiler(device):
    call = a_step(device)
    eager = copied(call)
    assert_same(torch.compile(serve, backend="aot_eager", fullgraph=True)(call), serve(eager))
    assert_same(call, eager)


def test_a_replayed_step_follows_its_lengths(gpu):
    call = a_step(gpu)
    serve(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = serve(call)
    call["seqlens_kv"] += 2
    eager = copied(call)
    graph.replay()
    assert_same(out, serve(eager))
    assert_same(call, eager)
