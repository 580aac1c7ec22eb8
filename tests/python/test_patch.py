"""`patch` never breaks or changes code that ran without it."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_accurate
from support import Recorder, assert_same, fixed_dout, with_gradients
from torch import nn
from torch.autograd import forward_ad
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import regard
from regard.torch import patch


def heads_first(device="cpu", *, dtype=torch.float32, leading=(2, 4), tokens=5, dim=8, grad=False):
    shape = (*leading, tokens, dim)
    return tuple(torch.randn(shape, dtype=dtype, device=device, requires_grad=grad) for _ in "qkv")


def runs_on_regard(function=sdpa):
    with Recorder() as recorder:
        function(*heads_first())
    return bool(recorder.calls)


def beside_stock(function, compare=torch.testing.assert_close):
    """Compares the function's results with and without a patch, which it returns."""
    expected = function()
    with patch() as counts:
        compare(function(), expected)
    return counts


def test_a_bare_statement_lasts_until_it_is_removed():
    patched = patch()
    assert runs_on_regard()
    patched.remove()
    patched.remove()
    assert not runs_on_regard()
    assert repr(patched) == "patch(served=1, passed_on={})"


def test_blocks_nest_and_end_after_an_error():
    @patch()
    def fail():
        with patch() as inner:
            assert runs_on_regard()
        assert runs_on_regard()
        raise KeyError(inner.served)

    assert not runs_on_regard()
    with pytest.raises(KeyError, match="1"):
        fail()
    assert not runs_on_regard()


def test_blocks_may_overlap_in_threads():
    with ThreadPoolExecutor(1) as thread:
        with patch():
            assert thread.submit(runs_on_regard).result()
            other = thread.submit(patch).result()
        assert runs_on_regard()
        thread.submit(other.remove).result()
        assert not thread.submit(runs_on_regard).result()
    assert not runs_on_regard()


def test_threads_may_come_and_go():
    inputs = heads_first()
    expected = sdpa(*inputs)

    def work(_):
        with patch() as counts:
            torch.testing.assert_close(sdpa(*inputs), expected)
        return counts.served

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(200)))
    assert not runs_on_regard()


def test_pytorchs_own_switch():
    registry.activate_flash_attention_impl("regard")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        served = runs_on_regard()
    registry.restore_flash_attention_impl()
    assert served
    assert not runs_on_regard()


def jagged(device):
    values, offsets = torch.randn(7, 2, 8, device=device), torch.tensor([0, 3, 7], device=device)
    x = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
    return sdpa(x, x, x).values()


def tangent(device):
    q, k, v = heads_first(device, leading=())
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q, k), k, v)).tangent


def under(backend, device):
    with sdpa_kernel(backend):
        return sdpa(*heads_first(device))


class Marked(torch.Tensor):
    pass


PASSED_ON = [
    ("float64", lambda device: with_gradients(sdpa, *heads_first(device, dtype=torch.float64))),
    ("empty", lambda device: sdpa(*heads_first(device, dim=0))),
    ("empty", lambda device: sdpa(*heads_first(device, tokens=0))),
    ("head dim", lambda device: sdpa(*heads_first(device, dim=640))),
    ("dropout_p", lambda device: sdpa(*heads_first(device, leading=()), dropout_p=1.0)),
    ("scale", lambda device: sdpa(*heads_first(device), scale=1e60).isnan()),
    ("on meta", lambda device: sdpa(*heads_first("meta")).shape),
    ("Marked", lambda device: sdpa(*(t.as_subclass(Marked) for t in heads_first(device)))),
    ("sdpa_kernel", partial(under, SDPBackend.MATH)),
    ("forward-mode", tangent),
    ("torch.func", lambda device: torch.func.grad(lambda *t: sdpa(*t).sum())(*heads_first(device))),
    (
        "torch.func",
        lambda device: torch.func.hessian(lambda *t: sdpa(*t).sum())(*heads_first(device, leading=())),
    ),
    ("with dropout", lambda device: sdpa(*heads_first(device, leading=(), grad=True), dropout_p=0.5)),
]


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@pytest.mark.parametrize(("reason", "function"), PASSED_ON, ids=[reason for reason, _ in PASSED_ON])
def test_what_regard_cannot_take_stays_with_pytorch(device, reason, function):
    counts = beside_stock(partial(seeded, function, device), assert_same)
    assert counts.served == 0
    assert [reason in given for given in counts.passed_on] == [True]
    with patch(strict=True), pytest.raises(regard.Unsupported, match=reason):
        function(device)


def test_jagged_tensors_causal_biases_and_vmap(device):
    q, k, v = heads_first(device)
    beside_stock(partial(seeded, jagged, device))
    beside_stock(lambda: sdpa(q[:, :, :3], k, v, causal_lower_right(3, 5)))
    beside_stock(lambda: torch.vmap(sdpa)(q, k, v))


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: sdpa(q, k.half(), v),
        lambda q, k, v: sdpa(q, k[..., :4], v),
        lambda q, k, v: sdpa(q, k[:, :2], v[:, :2]),
        lambda q, k, v: sdpa(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda q, k, v: sdpa(q[0, 0], k[0, 0], v[0, 0], enable_gqa=True),
        lambda q, k, v: sdpa(q[0, 0, 0], k, v),
        lambda q, k, v: sdpa(q, k, v, torch.zeros(5, 3)),
        lambda q, k, v: sdpa(q, k, v, torch.zeros(3, 2, 4, 5, 5)),
        lambda q, k, v: sdpa(q, k, v, torch.zeros(5, 5).long()),
        lambda q, k, v: sdpa(q[0, 0], k, v, torch.zeros(5, 5), is_causal=True),
        lambda q, k, v: sdpa(q, k, v, dropout_p=1.5),
        lambda q, k, v: sdpa(q, k.to("meta"), v),
    ],
)
def test_bad_calls_get_pytorchs_errors(call):
    def error():
        with pytest.raises((RuntimeError, IndexError)) as caught:
            call(*heads_first())
        return caught.type, str(caught.value)

    expected = error()
    with patch():
        assert error() == expected


@pytest.mark.parametrize("leading", [(2, 4), (4,), ()])
@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_rows_that_see_nothing(device, leading, hidden):
    mask = torch.ones(5, 5, dtype=torch.tensor(hidden).dtype, device=device)
    mask[2] = hidden
    inputs = heads_first(device, leading=leading)
    assert beside_stock(lambda: with_gradients(partial(sdpa, attn_mask=mask), *inputs)).served == 1


def test_autocast(device):
    q, k, v = heads_first(device)
    with torch.autocast(device, torch.bfloat16):
        compare = partial(torch.testing.assert_close, atol=2**-6, rtol=2**-7)
        assert beside_stock(lambda: sdpa(q, k.half(), v, q[..., :5]), compare).served == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_have_pytorchs_strides_which_views_rely_on(device, dtype):
    mask = torch.ones(6, 6, dtype=torch.bool, device=device)
    orders = ["bhsd", "bshd", "sbhd", "bhds"]
    for order, options, grad in product(orders, [{}, {"attn_mask": mask}, {"dropout_p": 0.5}], [False, True]):
        sizes = [{"b": 2, "h": 3, "s": 6, "d": 8}[axis] for axis in order]
        stored = torch.randn(sizes, dtype=dtype, device=device, requires_grad=grad)
        x = torch.einsum(f"{order}->bhsd", stored)
        assert beside_stock(lambda x=x, options=options: sdpa(x, x, x, **options).stride()).served == 1


@pytest.mark.parametrize("unfused", [False, True])
def test_what_pytorch_does_not_save_may_change_before_backward(device, unfused):
    def change(*leaves):
        q, k, v = (leaf * 1 for leaf in leaves)
        mask = torch.ones(5, 5, dtype=torch.bool, device=device).tril()
        out = sdpa(q, k, v, mask)
        for tensor in (q, k) if unfused else ():
            tensor.zero_()
        mask.zero_()
        return out.mul_(2) if unfused else out

    inputs = heads_first(device, leading=() if unfused else (2, 4))
    assert beside_stock(lambda: with_gradients(change, *inputs)).served == 1


def derivatives(function, *inputs):
    """Of the first three orders."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = [[function(*leaves)]]
    for _ in range(3):
        loss = sum(result.sin().mean() for result in results[-1])
        results.append(torch.autograd.grad(loss, leaves, create_graph=True))
    return results


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: sdpa(q, k[0, :2], v[0, :2], is_causal=True, enable_gqa=True, scale=0.3),
        lambda q, k, v: sdpa(q, q, q, (k @ v.mT)[..., :1, :]),
        lambda q, k, v: sdpa(q[0], k[0].detach(), v, k[0, 0, :, :5] > 0) + k,
    ],
)
def test_higher_derivatives_where_pytorch_has_them(function):
    inputs = heads_first()
    assert beside_stock(lambda: derivatives(function, *inputs)).served == 1


def test_higher_derivatives_drop_what_forward_dropped():
    q, k, v = heads_first(grad=True)
    with patch(strict=True):
        out = sdpa(q, k[:, :2], v[:, :2], dropout_p=0.4, enable_gqa=True)
    first = partial(torch.autograd.grad, out, (q, k, v), fixed_dout(out))
    differentiable = first(create_graph=True)
    torch.testing.assert_close(differentiable, first(retain_graph=True))
    assert torch.autograd.grad(differentiable[0].square().sum(), k)[0].any()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["forward", "backward", "both", "inside", "thread"])
def test_checkpointing_repeats_a_call_the_way_that_it_went(device, where, reentrant):
    def patched(*places):
        return patch() if where in places else nullcontext()

    def block(*inputs):
        with patched("inside"):
            out = sdpa(*inputs, dropout_p=0.5)
        return out.sin()

    def gradients(forward):
        inputs = seeded(partial(heads_first, device, grad=True))
        with patched("both", "thread"), ThreadPoolExecutor(1) as thread:
            with patched("forward"):
                out = thread.submit(forward, *inputs).result() if where == "thread" else forward(*inputs)
            with patched("backward"):
                out.sum().backward()
        return [tensor.grad for tensor in inputs]

    torch.testing.assert_close(
        gradients(partial(checkpoint, block, use_reentrant=reentrant)), gradients(block)
    )
    assert not runs_on_regard()


class Attention(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, inputs: torch.fx.symbolic_trace(module),
        lambda module, inputs: torch.export.export(module, inputs).module(),
        lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
        lambda module, inputs: torch.export.export(module, inputs).run_decompositions().module(),
    ],
    ids=["fx", "export", "strict export", "decomposed export"],
)
def test_traced_programs_do_not_need_regard(trace):
    inputs = heads_first()
    with patch():
        traced = trace(Attention(), inputs)
    assert not runs_on_regard(traced)
    torch.testing.assert_close(traced(*inputs), Attention()(*inputs))


@pytest.mark.parametrize("leading", [(2, 4), ()])
def test_compiled_graphs_are_served(device, leading):
    torch.compiler.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    aot = torch._dynamo.backends.common.aot_autograd(fw_compiler=backend)
    compiled = torch.compile(Attention(), backend=aot, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        inputs = heads_first(device, leading=leading, tokens=tokens)
        expected = with_gradients(Attention(), *inputs)
        with patch(strict=True):
            torch.testing.assert_close(with_gradients(compiled, *inputs), expected)
    assert ["regard.forward" in graphs[0], "regard.backward" in graphs[1], len(graphs)] == [True, True, 2]


def test_sizes_that_depend_on_data_compile_as_before():
    def selecting(q, k, v):
        kept = (k[0, 0, :, 0] > -9).nonzero()[:, 0]
        torch._check(kept.shape[0] > 1)
        return sdpa(q, k[:, :, kept], v[:, :, kept])

    inputs = heads_first()
    with patch() as counts, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        out = torch.compile(selecting, backend="aot_eager", fullgraph=True)(*inputs)
    assert list(counts.passed_on) == ["a size that depends on data"]
    torch.testing.assert_close(out, selecting(*inputs))


def test_the_compilers_cache_keeps_patched_graphs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def compiles_to_regard():
        torch.compiler.reset()
        compiled = torch.compile(Attention())
        compiled(*heads_first())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(*heads_first())
        return any("regard" in event.name for event in profile.events())

    with patch():
        assert compiles_to_regard()
    assert not compiles_to_regard()
    with patch():
        assert compiles_to_regard()


def test_inner_patches_leave_the_compilers_cache_key_as_they_found_it():
    before = torch.compiler.config.cache_key_tag
    with patch():
        outer = torch.compiler.config.cache_key_tag
        with patch(precision="8bit"):
            assert torch.compiler.config.cache_key_tag not in (before, outer)
        assert torch.compiler.config.cache_key_tag == outer != before
    assert torch.compiler.config.cache_key_tag == before


def test_dynamo_leaves_the_patch_alone():
    inputs, graphs = heads_first(), []
    skipped = torch.compiler.disable(Attention().forward, recursive=False)
    with patch() as counts:
        torch.compile(lambda: skipped(*inputs), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert (counts.served, graphs) == (1, [])


def multihead(causal, padding):
    module = nn.MultiheadAttention(32, 4)
    return module, lambda m, x: m(x, x, x, padding, need_weights=False, attn_mask=causal)[0], 1


def encoder_layer(causal, padding):
    module = nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True)
    return module, lambda m, x: m(x.transpose(0, 1), causal, is_causal=True).contiguous(), 1


def decoder(causal, padding):
    module = nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 4, 48, dropout=0), 2)
    return module, lambda m, x: m(x, x.flip(0), tgt_mask=causal, memory_key_padding_mask=padding), 4


@pytest.mark.parametrize("build", [multihead, encoder_layer, decoder])
def test_patched_modules_train_on_regard_and_match(device, build):
    causal = torch.ones(7, 7, dtype=torch.bool, device=device).triu(1)
    module, run, layers = build(causal, padding=causal[[4, 6]])
    stock, patched = module.to(device), copy.deepcopy(module).to(device)
    x, target = torch.randn(2, 7, 2, 32, device=device)

    def step(module):
        out = run(module, x)
        F.mse_loss(out.flatten(), target.flatten()).backward()
        return out, [parameter.grad for parameter in module.parameters()]

    expected = step(stock)
    with patch(strict=True) as training:
        torch.testing.assert_close(step(patched), expected)
    with torch.no_grad():
        expected = run(stock.eval(), x)
        with patch(strict=True) as inference:
            torch.testing.assert_close(run(patched.eval(), x), expected)
    assert training.served == inference.served == layers


@pytest.mark.parametrize(
    "masks", [(), ("src_mask",), ("src_key_padding_mask",), ("src_mask", "src_key_padding_mask")]
)
@torch.no_grad()
def test_the_layers_inference_path_is_served(device, masks):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, device=device).eval()
    layer.self_attn.in_proj_bias.normal_()
    x, causal = (
        torch.randn(2, 7, 32, device=device),
        torch.ones(7, 7, dtype=torch.bool, device=device).triu(1),
    )
    given = {name: causal if name == "src_mask" else causal[[4, 6]] for name in masks}
    assert beside_stock(lambda: layer(x, **given)).served == 1
    beside_stock(lambda: layer.self_attn(x, x, x, need_weights=True), assert_same)


@torch.no_grad()
def test_layers_keep_their_nested_tensors(device):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, device=device).eval()
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 7, 32, device=device)
    padding = torch.arange(7, device=device) >= torch.tensor([[4], [7]], device=device)
    counts = beside_stock(lambda: encoder(x, src_key_padding_mask=padding), assert_same)
    assert list(counts.passed_on) == ["a nested tensor"]
    nested = torch.nested.nested_tensor([x[0, :4], x[1]])
    beside_stock(lambda: layer.self_attn(nested, nested, nested, need_weights=False)[0].unbind(), assert_same)


@pytest.fixture(scope="module")
def opinfo():
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == "nn.functional.scaled_dot_product_attention")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_pytorchs_own_samples(device, dtype, opinfo):
    served = 0
    for sample in opinfo.sample_inputs(device, dtype):
        inputs, options = (sample.input, *sample.args), sample.kwargs
        stock = with_gradients(partial(opinfo.op, **options), *inputs)
        with patch() as counts:
            actual = with_gradients(partial(opinfo.op, **options), *inputs)
        served += counts.served
        assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in stock]
        if not counts.served:
            torch.testing.assert_close(actual, stock)
        elif options.get("dropout_p"):  # no two libraries drop the same elements
            assert all(tensor.isfinite().all() for tensor in actual)
        else:
            assert_sample_accurate(actual, inputs, options)
    assert bool(served) == (dtype != torch.float64)


def assert_sample_accurate(results, inputs, options):
    out, dq, dk, dv, q, k, v = (t if t.dim() == 4 else t[None] for t in (*results, *inputs))
    call = {"q": q.expand(len(k), -1, -1, -1), "k": k, "v": v, "layout": "bhsd", "align": "top_left"}
    call |= {"causal": options["is_causal"], "bias": options.get("attn_mask")}
    assert_accurate(
        {"out": out, "dk": dk, "dv": dv} | ({"dq": dq} if len(q) == len(k) else {}), call, fixed_dout(out)
    )


def test_a_decorator_covers_each_step_of_a_generator_and_counts():
    counts = patch()

    @counts
    def steps():
        yield runs_on_regard()
        yield runs_on_regard()

    assert [(inside, runs_on_regard()) for inside in steps()] == [(True, False)] * 2
    assert counts.served == 2
