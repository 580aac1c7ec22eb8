"""`regard.flex_attention` in PyTorch's place: its interface, its results, compilers and a real model."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from flex_oracle import assert_close, check, inputs, unfused
from support import assert_same, fixed_dout, with_gradients
from torch.nn.attention import flex_attention as stock
from torch.utils.checkpoint import checkpoint

import regard.flex_attention as ours
from regard.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def documents(device, tokens=150):
    ids = torch.arange(tokens, device=device) // 60
    return and_masks(lambda b, h, i, j: ids[i] == ids[j], lambda b, h, i, j: i >= j)


def everything(s, b, h, i, j, tokens, table):
    """A function, and a term of each kind."""
    gated = F.silu(s) * torch.sigmoid(tokens[b, h, j]) / (2 + abs(i - j).clamp(max=3).to(s.dtype))
    return (
        torch.where(~(j > 5) | (-j != -9), gated, -math.inf)
        + tokens[b, h, i]
        - tokens[b, 0, j]
        + table[h, i - j]
    )


def captured(device, tokens=150):
    return torch.randn(2, 2, tokens, device=device), torch.randn(2, 2 * tokens, device=device)


def test_names_and_signatures_are_pytorchs():
    assert set(ours.__all__) >= set(stock.__all__)
    for name in ("flex_attention", "create_block_mask"):
        own, theirs = (
            inspect.signature(getattr(module, name)).parameters.values() for module in (ours, stock)
        )
        assert [(p.name, p.kind, p.default) for p in own][: len(theirs)] == [
            (p.name, p.kind, p.default) for p in theirs
        ]


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
def test_results_are_pytorchs(device):
    (q, k, v), tensors = inputs(device, kv_heads=1), captured(device)
    mask = stock.create_block_mask(documents(device), 2, None, 150, 150, device)
    call = (
        q,
        k[:1],
        v[:1, ..., :8],
        lambda s, b, h, i, j: everything(s, b, h, i, j, *tensors),
        mask,
        0.3,
        True,
        True,
    )
    for actual, expected in zip(flex_attention(*call), stock.flex_attention(*call), strict=True):
        assert_close(actual, expected)


def test_only_what_is_asked_for_is_returned(device):
    qkv = inputs(device, queries=9)
    out, lse, max_scores = unfused(*qkv)
    assert_close(flex_attention(*qkv, kernel_options={"BLOCK_M": 64}), out)
    assert flex_attention(*qkv, return_aux=AuxRequest())[1] == (None, None)
    for wanted, expected in enumerate((lse, max_scores)):
        aux = flex_attention(*qkv, return_aux=AuxRequest(wanted == 0, wanted == 1))[1]
        assert_close(aux[wanted], expected)
        assert aux[1 - wanted] is None
    with torch.autocast(device, torch.bfloat16):
        assert flex_attention(*qkv).dtype == torch.bfloat16


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_sequences(device, queries, keys):
    mask = create_block_mask(documents(device), None, None, queries, keys, device)
    out = flex_attention(*inputs(device, queries=queries, keys=keys), lambda s, b, h, i, j: s * j, mask)
    assert_same(out, torch.zeros(2, 2, queries, 16, device=device))


def test_bad_calls_are_named():
    q, k, v = inputs("cpu", batch=4, queries=4)
    for arguments, keywords, error, message in (
        ((q, k[:, :1], v[:, :1]), {}, ValueError, "enable_gqa"),
        ((q, k[:2], v[:2]), {}, ValueError, "4 batch entries and key 2"),
        ((q[0], k, v), {}, NotImplementedError, "query must be a dense tensor of 4 axes"),
        ((q, None, v), {}, TypeError, "key has type NoneType"),
        ((q, k, v), {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "both"),
        ((q, k, v), {"block_mask": q > 0}, TypeError, "block_mask has type Tensor"),
        ((q, k, v), {"return_aux": True}, TypeError, "return_aux has type bool"),
        ((q, k, v), {"kernel_options": 64}, TypeError, "kernel_options has type int"),
    ):
        with pytest.raises(error, match=message):
            flex_attention(*arguments, **keywords)


@pytest.mark.parametrize("create", [create_block_mask, stock.create_block_mask], ids=["ours", "pytorchs"])
def test_it_compiles_whole(device, create):
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    mask = create(documents(device), None, None, 150, 150, device)
    check(inputs(device), everything, mask, captured(device), compiled)


def test_it_compiles_inside_a_checkpoint(device):
    def layer(*arguments, **keywords):
        return checkpoint(flex_attention, *arguments, use_reentrant=False, **keywords)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    mask = create_block_mask(documents(device), None, None, 150, 150, device)
    check(inputs(device), everything, mask, captured(device), compiled)


def test_new_lengths_and_values_need_no_new_graph(device):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    def attend(q, k, v, table, ids):
        tokens = q.shape[2]
        mask = create_block_mask(
            lambda b, h, i, j: (ids[i] == ids[j]) & (j < tokens - 9), None, None, tokens, tokens, q.device
        )
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, j - i + tokens], mask), mask

    for tokens in (150, 290, 400):
        qkv, table = inputs(device, batch=3, queries=tokens), captured(device, tokens)[1]
        out, mask = attend(*qkv, table, torch.arange(tokens, device=device) // 77)
        assert_close(
            out, unfused(*qkv, lambda s, b, h, i, j, t=table, n=tokens: s + t[h, j - i + n], mask)[0]
        )
    assert len(graphs) == 1


def test_a_compiled_graph_may_refill_lists_unnoticed(device):
    """As Inductor does, when it uses a buffer again."""
    qkv, compiled = (
        inputs(device, queries=256),
        torch.compile(flex_attention, backend="eager", fullgraph=True),
    )
    counts, indices = (
        torch.ones(shape, dtype=torch.int32, device=device) for shape in ((1, 1, 2), (1, 1, 2, 2))
    )
    mask = BlockMask.from_kv_blocks(counts, indices)
    for block in (1, 0):
        indices.data.fill_(block)
        assert_close(compiled(*qkv, block_mask=mask), unfused(*qkv, None, mask)[0])


def test_dynamo_traces_what_python_does():
    real, whole, table = torch.tensor(0.5), torch.tensor(3), torch.randn(4, 9)

    def score_mod(s, b, h, i, j):
        m = j + 1
        for n in (3, whole):
            m += (n - j) * (n // (j + 1)) + j // n + n % (j + 1) + (j - n) % n + (n & j) + (j | n) + (n ^ j)
            m -= (
                (n < j).int()
                + (n >= j).int() * (j > n)
                - (j <= n).long()
                + ((n == j) | (j != n)) * (n << j % 2)
            )
            m //= 2
            m %= 50
        for x in (0.5, real):
            m = (x - m) / x + x / (2 + m.tanh()) + x ** m.sin() + (m * x).cos().abs() ** x
        return s * m.sin() + (table[h, :3] * table[:3, j]).sum() + torch.clamp(real, max=j / 9) + table[h][j]

    qkv = inputs("cpu", queries=9)
    compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
    assert_same(compiled(*qkv, score_mod), flex_attention(*qkv, score_mod))


def test_a_graph_break_in_a_function_runs_it_eagerly(capsys):
    def score_mod(s, b, h, i, j):
        print("traced")
        return s * j

    qkv = inputs("cpu", queries=9)
    assert_same(
        torch.compile(flex_attention, backend="eager")(*qkv, score_mod), flex_attention(*qkv, score_mod)
    )
    assert capsys.readouterr().out == "traced\n" * 2


def test_export_checkpoint_and_func(device):
    mask = create_block_mask(documents(device), None, None, 150, 150, device)

    class Layer(torch.nn.Module):
        def forward(self, q, k, v, tokens, table):
            return flex_attention(q, k, v, lambda *own: everything(*own, tokens, table), mask)

    layer, tensors = Layer(), (*inputs(device), *captured(device))
    out, pull = torch.func.vjp(layer, *tensors)
    expected = with_gradients(layer, *tensors)
    for results in (
        (out, *pull(fixed_dout(out))),
        with_gradients(torch.export.export(layer, tensors).module(), *tensors),
        with_gradients(lambda *given: checkpoint(layer, *given, use_reentrant=False), *tensors),
    ):
        for actual, right in zip(results, expected, strict=True):
            assert_close(actual, right)


def test_a_cuda_graph_sees_present_values(gpu):
    ids, half = torch.arange(150, device=gpu) // 20, torch.tensor(0.5)
    qkv, tensors = inputs(gpu, torch.bfloat16), captured(gpu)
    mask = create_block_mask(lambda b, h, i, j: ids[i] >= ids[j], None, None, 150, 150, gpu)
    call = (*qkv, lambda *own: everything(*own, *tensors) + half, mask)
    flex_attention(*call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex_attention(*call)
    for tensor in (ids, *tensors):
        tensor.neg_()
    graph.replay()
    assert_same(out, flex_attention(*call))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_transformers_model_runs_on_it(device, kind, monkeypatch):
    models = pytest.importorskip("models")
    calls = []

    def counted(*arguments, training, **keywords):
        calls.append(keywords["block_mask"])
        return flex_attention(*arguments, **keywords)

    monkeypatch.setattr("transformers.integrations.flex_attention.compile_friendly_flex_attention", counted)
    monkeypatch.setattr("transformers.masking_utils.create_block_mask", create_block_mask)
    model = models.small(kind).to(device)
    tokens, real = models.tokens(model, 2, 140), (torch.arange(140) < torch.tensor([[140], [31]])).to(device)

    def results(implementation):
        model.set_attn_implementation(implementation)
        logits = model(tokens, attention_mask=real.long()).logits[real]
        return logits, *torch.autograd.grad(logits, list(model.parameters()), fixed_dout(logits))

    for actual, expected in zip(results("flex_attention"), results("eager"), strict=True):
        assert_close(actual, expected)
    assert [type(mask) for mask in calls] == [BlockMask] * 2
