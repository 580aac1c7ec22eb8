"""What serving engines ask for: trees of drafts, a result in their own buffer, and one graph for any mix."""

import numpy as np
import pytest
import torch
from support import assert_same, qkv

import regard
from regard.torch import WorkList, attention, explain, weights

# Token 0 is the root, 1 and 2 are its children, and 3 is a child of 1.
TREE = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]], dtype=torch.bool)


def test_a_draft_sees_the_cache_and_its_own_branch(backend):
    name, device = backend
    q, k, v = qkv(device, torch.float16, queries=4, keys=150, kv_heads=2)
    out = attention(q, k, v, draft_mask=TREE.to(device), backend=name)
    for draft, branch in enumerate(TREE):
        seen = torch.cat([torch.arange(146), 146 + branch.nonzero()[:, 0]])
        alone = attention(q[:, draft, None], k[:, seen], v[:, seen], backend=name)
        torch.testing.assert_close(out[:, draft, None], alone, atol=1e-3, rtol=1e-3)


def test_a_prompt_beside_the_trees_is_only_causal(device):
    q, k, v = qkv(device, batch=3, queries=9, keys=20)
    options = {"causal": True, "seqlens_q": torch.tensor([4, 9, 3], device=device)}
    options["seqlens_kv"] = torch.tensor([20, 15, 2], device=device)
    mask = torch.ones(3, 1, 9, 20, dtype=torch.bool, device=device)
    mask[0, 0, :4, 16:], mask[2, 0, :3, :2] = TREE, TREE[:3, 1:3]
    drafts = {"draft_mask": TREE.to(device).expand(3, 4, 4)}
    torch.testing.assert_close(
        attention(q, k, v, **drafts, **options), attention(q, k, v, mask=mask, **options)
    )
    assert_same(weights(q, k, **drafts, **options), weights(q, k, mask=mask, **options))


def test_a_draft_mask_must_be_square_and_has_no_backward():
    with pytest.raises(ValueError, match=r"draft_mask has shape \[3, 4\].*\[drafts, drafts\]"):
        attention(*qkv("cpu", queries=4), draft_mask=TREE[:3])
    out = attention(*qkv("cpu", queries=4, grad=True), draft_mask=TREE)
    with pytest.raises(ValueError, match="drafts are for forward only"):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_out_gets_the_result_whatever_its_strides(device, compiled):
    q, k, v = qkv(device, torch.bfloat16)
    call = torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention
    buffer = torch.full((2, 4, 19, 32), 7, dtype=q.dtype, device=device)
    out = buffer[..., :16].transpose(1, 2)
    results = call(q, k, v, causal=True, out=out, return_lse=True)
    assert results[0].data_ptr() == out.data_ptr()
    assert_same((out, results[1]), attention(q, k, v, causal=True, return_lse=True))
    assert (buffer[..., 16:] == 7).all()
    assert explain(q, k, v, out=out).backend == explain(q, k, v).backend


@pytest.mark.parametrize("which", range(3))
def test_out_may_be_an_input(device, which):
    inputs = qkv(device, queries=200)
    expected = attention(*inputs)
    assert_same(attention(*inputs, out=inputs[which]), expected)


def test_autograd_learns_that_out_has_changed():
    q, k, v = qkv("cpu")
    out, weight = torch.zeros_like(q), torch.ones_like(q, requires_grad=True)
    loss = (out * weight).sum()
    attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("shares_storage", [False, True])
def test_a_bad_out_is_refused(shares_storage):
    q, k, v = qkv("cpu")
    out = q if shares_storage else torch.empty_like(q)
    with pytest.raises(ValueError, match=r"out has shape \[2, 18, 4, 16\]"):
        attention(q, k, v, out=out[:, 1:])
    with pytest.raises(TypeError, match=r"out is .*int32"):
        attention(q, k, v, out=out.view(torch.int32))
    with pytest.raises(ValueError, match="out is given, but k requires a gradient"):
        attention(q, k.requires_grad_(), v, out=out)


@pytest.mark.parametrize("function", [attention, explain])
def test_explain_refuses_the_same_out_and_work_list(function):
    q, k, v = qkv("cpu")
    with pytest.raises(TypeError, match="out has type int"):
        function(q, k, v, out=3)
    with pytest.raises(TypeError, match="out must be a dense tensor"):
        function(q, k, v, out=q.to_sparse())
    with pytest.raises(TypeError, match="work_list has type dict"):
        function(q, k, v, work_list={})
    with pytest.raises(ValueError, match="work_list is given, but k requires a gradient"):
        function(q, k.requires_grad_(), v, work_list=WorkList())


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.detach], ids=["numpy", "dlpack"])
def test_arrays_take_out_too(convert):
    q, k, v = map(convert, qkv("cpu"))
    out = convert(torch.empty(q.shape))
    outputs, expected = regard.forward(q, k, v, out=out), regard.forward(q, k, v)
    assert outputs.out is out
    np.testing.assert_array_equal(out, expected.out)
    np.testing.assert_array_equal(regard.backward(outputs, q).dk, regard.backward(expected, q).dk)
    with pytest.raises(ValueError, match="out overlaps v"):
        regard.forward(q, k, v, out=v)


def test_a_read_only_out_is_refused():
    q, k, v = (tensor.numpy() for tensor in qkv("cpu"))
    out = np.empty_like(q)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        regard.forward(q, k, v, out=out)


MIXES = [
    [(1, 3000)] * 48,
    [(1, 900)] * 20 + [(400, 4000)] + [(0, 0)] * 20 + [(5, 2500)] * 7,
    [(512, 512)] + [(0, 0)] * 47,
    [(0, 0)] * 48,
]


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_graph_serves_every_mix(gpu_backend, deterministic):
    q = torch.randn(512, 16, 128, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 48 * 256, 16, 4, 128, dtype=q.dtype, device="cuda")
    table = torch.randperm(48 * 256, device="cuda").view(48, 256)
    starts, lengths = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (49, 48))
    options = {"causal": True, "deterministic": deterministic, "backend": gpu_backend, "layout": "thd"}
    out, graph = torch.empty_like(q), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attention(q, k, v, cu_seqlens_q=starts, seqlens_kv=lengths, page_table=table, out=out, **options)

    for mix in MIXES:
        queries, keys = torch.tensor(mix).T
        starts[1:], lengths[:] = queries.cumsum(0), keys
        graph.replay()
        assert not out[queries.sum() :].any()
        for request in queries.nonzero()[::5, 0]:
            rows, one = slice(*starts[request : request + 2].tolist()), slice(request, request + 1)
            offsets = torch.tensor([0, queries[request]], device="cuda")
            alone = attention(
                q[rows], k, v, cu_seqlens_q=offsets, seqlens_kv=lengths[one], page_table=table[one], **options
            )
            bound = 0 if deterministic else 1e-2
            torch.testing.assert_close(out[rows], alone, atol=bound, rtol=bound)


def test_layers_share_a_work_list_only_while_the_offsets_stay(gpu_backend):
    q = torch.randn(300, 8, 64, dtype=torch.float16, device="cuda")
    layers = torch.randn(3, 2, 600, 16, 2, 64, dtype=q.dtype, device="cuda")
    starts = torch.tensor([0, 1, 200, 205], device="cuda")
    step = {"layout": "thd", "cu_seqlens_q": starts, "causal": True, "backend": gpu_backend}
    step["page_table"] = torch.arange(600, device="cuda").view(3, 200)
    step["seqlens_kv"] = torch.tensor([3000, 2500, 3100], device="cuda")
    work_list = WorkList()
    for window in (None, (1500, 0)):
        for k, v in layers:
            expected = attention(q, k, v, **step, window=window)
            assert_same(attention(q, k, v, **step, window=window, work_list=work_list), expected)

    starts[3] = 207
    out = attention(q, k, v, **step, window=window, work_list=work_list)
    assert_same(out[:200], expected[:200])
    assert out[200:207].isnan().all()
    with pytest.raises(ValueError, match=r"cu_seqlens_q holds 207 .* while a work list is reused"):
        regard.raise_pending_error()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_work_list_changes_no_result(device, compiled):
    call = torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention
    inputs = qkv(device)
    assert_same(call(*inputs, work_list=WorkList()), attention(*inputs))
