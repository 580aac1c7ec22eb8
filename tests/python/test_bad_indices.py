"""A GPU cannot refuse a bad index value without waiting. That sequence gets NaN, and a later call fails."""

import pytest
import torch
from support import assert_same, fixed_dout

import regard
from regard.torch import attention

BATCH, HEADS, KV_HEADS, DIM, KEYS, PAGE = 4, 8, 2, 64, 640, 16
FAULTY = 2


@pytest.fixture(params=["hopper", "tile", "decode"])
def named(request, gpu):
    described = next(backend for backend in regard.backends() if backend.name == request.param)
    if described.state != "able":
        pytest.skip(f"needs the {described.name} back end: {described.detail}")
    return request.param


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def indices(*values):
    return torch.tensor(values, device="cuda")


def dense(queries):
    k, v = randn(2, BATCH, KEYS, KV_HEADS, DIM)
    lengths = {"seqlens_q": indices(*[queries] * BATCH), "seqlens_kv": indices(600, 300, 500, 640)}
    return {"q": randn(BATCH, queries, HEADS, DIM), "k": k, "v": v, **lengths}


def paged(queries):
    call = dense(queries)
    pools = {name: call[name].view(-1, PAGE, KV_HEADS, DIM) for name in "kv"}
    return call | pools | {"page_table": torch.randperm(BATCH * KEYS // PAGE, device="cuda").view(BATCH, -1)}


def packed(queries):
    call = {name: dense(queries)[name].flatten(0, 1) for name in "qkv"}
    starts = torch.arange(BATCH + 1, device="cuda")
    return call | {"layout": "thd", "cu_seqlens_q": starts * queries, "cu_seqlens_kv": starts * KEYS}


def biased(queries):
    return packed(queries) | {"seqlens_kv": indices(100, 200, 300, 304), "bias": randn(queries, 304)}


def segmented(queries):
    call = {name: dense(queries)[name] for name in "qkv"}
    for side, tokens in (("q", queries), ("kv", KEYS)):
        call[f"segment_ids_{side}"] = (1 + torch.arange(tokens, device="cuda") * 3 // tokens).repeat(BATCH, 1)
    return call


def positioned(queries):
    call = segmented(queries)
    return call | {f"segment_pos_{side}": call[f"segment_ids_{side}"].cumsum(1) for side in ("q", "kv")}


# A sound call, the argument and place to spoil, the bad value, and the sequences that are then at fault.
FAULTS = {
    "negative page": (paged, "page_table", (FAULTY, 3), -1, [FAULTY]),
    "page past the pool": (paged, "page_table", (FAULTY, 31), BATCH * KEYS // PAGE, [FAULTY]),
    "page past int32": (paged, "page_table", (FAULTY, 0), 2**32 + 1, [FAULTY]),
    "length past the pages": (paged, "seqlens_kv", FAULTY, KEYS + 1, [FAULTY]),
    "length past the cache": (dense, "seqlens_kv", FAULTY, KEYS + 1, [FAULTY]),
    "negative length": (dense, "seqlens_kv", FAULTY, -5, [FAULTY]),
    "too many queries": (dense, "seqlens_q", FAULTY, 1000, [FAULTY]),
    "offset past the end": (packed, "cu_seqlens_kv", BATCH, 10**6, [3]),
    "negative offset": (packed, "cu_seqlens_q", 2, -1, [1, 2]),
    "offset in the middle past the end": (packed, "cu_seqlens_kv", 2, 10**6, [1, 2]),
    "falling offsets": (packed, "cu_seqlens_kv", 3, 2 * KEYS - 1, [1, 2, 3]),
    "sequence longer than its bias": (biased, "seqlens_kv", FAULTY, 305, [FAULTY]),
    "id in two runs": (segmented, "segment_ids_kv", (FAULTY, -1), 1, [FAULTY]),
    "position past int32": (positioned, "segment_pos_kv", (FAULTY, 7), 2**40, [FAULTY]),
}


def results_of(call, backend):
    """Each is [sequences, ...]."""
    trains = backend != "decode" and "page_table" not in call
    leaves = {name: call[name].detach().requires_grad_(trains) for name in "qkv"}
    out = attention(**call | leaves, causal=True, deterministic=trains, backend=backend)
    gradients = torch.autograd.grad(out, list(leaves.values()), fixed_dout(out)) if trains else ()
    return [result.detach().reshape(BATCH, -1) for result in (out, *gradients)]


def assert_only_these_are_nan(results, sound_results, faulty):
    others = [sequence for sequence in range(BATCH) if sequence not in faulty]
    for result, sound in zip(results, sound_results, strict=True):
        assert result[faulty].isnan().all()
        # Decode splits keys by the lengths of the whole batch, which moves the last bit.
        torch.testing.assert_close(result[others], sound[others], rtol=2**-7, atol=2**-10)


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_value_gives_nan_and_fails_one_later_call(named, fault, captured):
    make, argument, place, value, faulty = FAULTS[fault]
    call = make(3 if named == "decode" else 200)
    if named == "decode" and "segment_ids_q" in call:
        with pytest.raises(regard.Unsupported, match=r"segment[ _]ids"):
            results_of(call, named)
        return
    sound_results, sound_value = results_of(call, named), call[argument][place].item()
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = results_of(call, named)
    call[argument][place] = value
    torch.cuda._sleep(200_000_000)  # so that backward is queued before forward reports
    if captured:
        graph.replay()
    else:
        results = results_of(call, named)
    assert not torch.cuda.current_stream().query(), "the call waited"
    assert_only_these_are_nan(results, sound_results, faulty)

    call[argument][place] = sound_value
    with pytest.raises(ValueError, match=f"an earlier call on cuda:0 gave NaN.*{argument}"):
        results_of(call, named)
    assert_same(results_of(call, named), sound_results)


def test_a_program_that_only_replays_can_ask_for_the_error(gpu):
    call = paged(1)
    call["page_table"][1, 0] = -7
    attention(**call)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="page_table holds -7 for sequence 1"):
        regard.raise_pending_error()
    regard.raise_pending_error()


def test_on_request_the_call_itself_fails(gpu, monkeypatch):
    monkeypatch.setenv("REGARD_CHECK", "1")
    call = paged(1)
    call["page_table"][1, 2] = -7
    with pytest.raises(ValueError, match=r"page_table\[1, 2\] is -7"):
        attention(**call)
