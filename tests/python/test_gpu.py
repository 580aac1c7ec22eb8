"""What only a GPU can show: graphs, streams, waiting, copies and memory."""

from functools import partial

import pytest
import torch
from accuracy import assert_accurate, check_attention
from support import assert_same, fixed_dout, qkv, revealing_inputs, with_gradients

import regard
from regard.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from regard.torch import attention, dropout_mask, explain, merge, scaled_dot_product_attention


def fastest_backend():
    return "hopper" if any(b.name == "hopper" and b.state == "able" for b in regard.backends()) else "tile"


def captured(function):
    """A graph of the function, and its results, which each replay writes anew."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


def test_each_replay_draws_a_new_mask_and_gives_its_gradient(gpu):
    zeros, identity = revealing_inputs(gpu, torch.bfloat16, 64)

    def step():
        v = identity.detach().requires_grad_()
        out = attention(zeros, zeros, v, dropout_p=0.5)
        return out.detach(), torch.autograd.grad(out, v, identity)[0]

    graph, (out, dv) = captured(step)
    masks = []
    for _ in range(3):
        graph.replay()
        assert_same(dv, out.transpose(1, 3))
        assert not any(torch.equal(out, mask) for mask in masks)
        masks.append(out.clone())


@pytest.mark.parametrize("dim", [64, 256])
def test_a_hundred_deterministic_backward_runs_give_the_same_bits(gpu_backend, dim):
    inputs = qkv("cuda", torch.bfloat16, batch=3, queries=1500, heads=8, kv_heads=2, dim=dim, grad=True)
    bias, sinks = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((8, 1500, 1500), (8,)))
    options = {"causal": True, "dropout_p": 0.1, "deterministic": True, "backend": gpu_backend}
    out, leaves = attention(*inputs, bias=bias, sinks=sinks, **options), (*inputs, bias, sinks)
    backward = partial(torch.autograd.grad, out, leaves, fixed_dout(out), retain_graph=True)
    first = backward()
    assert all(all(map(torch.equal, backward(), first)) for _ in range(100))


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("with_options", [False, True])
def test_deterministic_bits_repeat_beside_other_work(gpu_backend, dim, with_options):
    inputs = qkv("cuda", torch.bfloat16, batch=2, queries=1100, heads=8, kv_heads=2, dim=dim)
    options = {"causal": True, "deterministic": True, "backend": gpu_backend}
    if with_options:
        inputs = (*inputs, torch.randn(8, 1100, 1100, device="cuda"), torch.randn(8, device="cuda"))
        options |= {"dropout_p": 0.1, "rng_state": torch.tensor([1, 2], device="cuda")}

    def attend(q, k, v, bias=None, sinks=None):
        return attention(q, k, v, bias=bias, sinks=sinks, **options)

    alone = with_gradients(attend, *inputs)
    graph, results = captured(lambda: with_gradients(attend, *inputs))
    matrix, other = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream()
    for rows in range(128, 4096, 128):
        torch.cuda._sleep(1_000_000)  # both streams' work is queued before either starts
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            for _ in range(4):
                matrix[:rows] @ matrix  # as it grows, it holds more of the multiprocessors
        graph.replay()
        assert_same(results, alone)


def test_the_compilers_own_graphs_draw_new_masks(gpu):
    zeros, identity = revealing_inputs(gpu, torch.bfloat16, 64)
    dropping = torch.compile(partial(attention, dropout_p=0.5), fullgraph=True, mode="reduce-overhead")
    masks = []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        v = identity.detach().requires_grad_()
        out = dropping(zeros, zeros, v)
        masks.append(out.detach().clone())
        assert_same(torch.autograd.grad(out, v, identity)[0], masks[-1].transpose(1, 3))
    assert not any(torch.equal(masks[-1], mask) for mask in masks[:-1])


def test_one_graph_serves_every_step_of_decoding(gpu):
    q, k, v = qkv(gpu, torch.bfloat16, queries=1, kv_heads=2, dim=64)
    _, *caches = qkv(gpu, torch.bfloat16, keys=700, kv_heads=2, dim=64)
    lengths = torch.tensor([0, 300], dtype=torch.int32, device=gpu)
    graph, out = captured(lambda: flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths))
    for _ in range(3):
        lengths += 129
        graph.replay()
        assert_same(caches[0][[0, 1], lengths], k[:, 0])
        assert_accurate({"out": out}, {"q": q, "k": caches[0], "v": caches[1], "seqlens_kv": lengths + 1})


def test_a_program_that_only_replays_can_ask_for_its_error(gpu):
    inputs, lengths = qkv(gpu, torch.bfloat16, dim=64), torch.tensor([19, 5], device=gpu)
    graph, out = captured(lambda: attention(*inputs, seqlens_kv=lengths))
    lengths[1] = 20
    graph.replay()
    torch.cuda.synchronize()
    assert out.isnan().flatten(1).all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match="seqlens_kv"):
        regard.raise_pending_error()
    assert regard.raise_pending_error() is None, "it is raised once"


def test_a_call_runs_on_the_current_stream(gpu):
    inputs = qkv(gpu, torch.bfloat16, dim=64)
    late = [torch.zeros_like(tensor) for tensor in inputs]
    with_gradients(attention, *late)  # loading a kernel may wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # on any other stream, attention would read the zeros
        results = with_gradients(attention, *(a.copy_(b) for a, b in zip(late, inputs, strict=True)))
    torch.cuda.synchronize()
    named = dict(zip(("out", "dq", "dk", "dv"), results, strict=True))
    assert_accurate(named, dict(zip("qkv", inputs, strict=True)), fixed_dout(results[0]))


def test_a_call_runs_where_its_tensors_are(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    check_attention(**dict(zip("qkv", qkv("cuda:1", torch.bfloat16, dim=64), strict=True)))
    assert torch.cuda.current_device() == 0


def test_no_call_waits_for_the_device(gpu):
    """While a graph is being captured, any wait is an error, whether PyTorch's or the library's."""
    inputs = qkv(gpu, torch.bfloat16, dim=64)
    starts, lengths = torch.tensor([0, 7, 19], device=gpu), torch.tensor([5, 9], device=gpu)
    ids, angles = torch.ones(2, 19, dtype=torch.int64, device=gpu), torch.ones(19, 8, device=gpu)

    def forward(q, k, v):
        out, lse = attention(q, k, v, segment_ids_q=ids, segment_ids_kv=ids, causal=True, return_lse=True)
        packed = flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, lengths.max(), lengths.max())
        return merge([out, out], [lse, lse])[0] + packed + scaled_dot_product_attention(q, k, v)

    def everything():
        q, k, v = (tensor.clone() for tensor in inputs)
        new = q[:, :1]
        decoded = flash_attn_with_kvcache(
            new, k, v, new, new, angles, angles, lengths, starts[:2] // 7, lengths - 2
        )
        return with_gradients(forward, *inputs)[0], decoded, dropout_mask((1, 2, 3, 4), 0.5, lengths)

    graph, results = captured(everything)
    graph.replay()
    assert_same(results, everything())


def test_awkward_inputs_are_copied_only_to_reach_a_faster_back_end(gpu):
    q, k, v = qkv(gpu, torch.bfloat16, queries=530, dim=64)
    assert explain(q, k, v).copies == ()
    call = {"q": torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q), "k": k, "v": v.mT.contiguous().mT}
    explanation = explain(**call)
    assert explanation.backend == fastest_backend()
    assert explanation.copies == (("q", "v") if explanation.backend == "hopper" else ())
    assert ("copying q, v" in str(explanation)) == bool(explanation.copies)
    assert explain(**call, backend="tile").copies == ()
    assert explain(**call | {"q": q[:, :1]}).copies == (), "decoding reads the cache only once"
    check_attention(**call, dout=q.new_ones(()).expand_as(q))


@pytest.mark.parametrize(
    ("shape", "shared"), [((4, 197, 197), True), ((2, 1, 1, 197), True), ((2, 4, 197, 197), False)]
)
def test_a_shared_bias_is_padded_to_aligned_rows(gpu, gpu_backend, shape, shared):
    call = dict(zip("qkv", qkv(gpu, torch.bfloat16, queries=197, dim=64), strict=True))
    call |= {"bias": torch.randn(shape, dtype=torch.bfloat16, device=gpu), "backend": gpu_backend}
    assert explain(**call).copies == (("bias",) if shared and gpu_backend == "hopper" else ())
    check_attention(**call)


def memory_beyond_results(function, *inputs):
    """Of forward and backward, in multiples of the first input's size."""
    leaves, dout = [tensor.requires_grad_() for tensor in inputs], torch.randn_like(inputs[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = function(*leaves)
    results = (out, *torch.autograd.grad(out, leaves, dout))
    extra = torch.cuda.max_memory_allocated() - before - sum(result.nbytes for result in results)
    assert all(result.isfinite().all() for result in results)
    return extra / inputs[0].nbytes


def test_memory_of_a_long_sequence(gpu, record_property):
    inputs = qkv(gpu, torch.bfloat16, batch=1, queries=131_072, heads=16, dim=128)
    ratio = memory_beyond_results(lambda *inputs: attention(*inputs, causal=True), *inputs)
    record_property("memory over q", ratio)
    assert ratio < 3


def test_memory_of_triangle_attention(gpu, record_property):
    inputs = qkv(gpu, torch.bfloat16, batch=384, queries=384, heads=4, dim=32)
    bias = torch.randn(1, 384, 384, 4, dtype=torch.bfloat16, device=gpu).permute(0, 3, 1, 2)
    mask = torch.rand(384, 1, 1, 384, device=gpu) < 0.9
    explanation = explain(*inputs, bias=bias, mask=mask)
    assert (explanation.backend, explanation.copies) == (fastest_backend(), ("bias",))
    ratio = memory_beyond_results(
        lambda q, k, v, bias: attention(q, k, v, bias=bias, mask=mask), *inputs, bias
    )
    record_property("memory over q", ratio)
    assert ratio < 3
