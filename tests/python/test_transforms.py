"""Compilers and transforms give what eager calls give."""

from functools import partial

import numpy as np
import pytest
import torch
from support import assert_same, qkv, with_gradients
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from regard._arguments import GRADIENTS
from regard.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from regard.torch import attention, merge, scaled_dot_product_attention
from regard.torch._operators import OPERATORS

compile_whole = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setenv("REGARD_DETERMINISTIC", "1")


def with_many_options(q, k, v, bias, sinks):
    lengths = torch.full((q.shape[0],), q.shape[1] - 2, device=q.device)
    options = {"causal": True, "window": (q.shape[1] // 2, None), "softcap": 20.0, "dropout_p": 0.25}
    out, lse = attention(
        q, k, v, bias=bias, sinks=sinks, seqlens_q=lengths, seqlens_kv=lengths, return_lse=True, **options
    )
    return out + lse.clamp(min=0).mT[..., None]


def inputs_for(device, batch=3, tokens=19):
    extras = torch.randn(4, tokens, tokens, device=device), torch.randn(4, device=device)
    return *qkv(device, batch=batch, queries=tokens, kv_heads=2), *extras


def seeded(function, *inputs):
    torch.manual_seed(1)
    return with_gradients(function, *inputs)


def test_one_compiled_graph_serves_every_shape(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_whole(with_many_options, backend=counter, dynamic=True)
    for batch, tokens in ((3, 19), (5, 33), (7, 12)):
        inputs = inputs_for(device, batch, tokens)
        assert_same(seeded(compiled, *inputs), seeded(with_many_options, *inputs))
    assert counter.frame_count == 1


def test_inductor_finds_the_strides_that_were_traced(device, monkeypatch):
    monkeypatch.setenv("CI", "1")  # makes Inductor stricter about operators that it does not know

    def function(*inputs):
        return attention(*(tensor.transpose(0, 1) for tensor in inputs), causal=True)

    # There is no C++ to generate here, so Inductor need not spend half a minute probing the compiler.
    compiled = torch.compile(function, fullgraph=True, options={"cpp.vec_isa_ok": False})
    inputs = qkv(device)
    assert_same(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_the_number_of_tokens_may_depend_on_data(device):
    def unpadded(x, real, starts):
        tokens = x[real]
        return attention(tokens, tokens, tokens, layout="thd", cu_seqlens_q=starts, cu_seqlens_kv=starts)

    real = torch.arange(19, device=device) < torch.tensor([[7], [12]], device=device)
    inputs = qkv(device)[0], real, torch.tensor([0, 7, 19], device=device)
    assert_same(compile_whole(unpadded)(*inputs), unpadded(*inputs))


def test_the_drop_ins_compile(device):
    def function(q, k, v):
        starts = torch.tensor([0, 7, 19], device=q.device)
        packed = flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 12, 12, causal=True)
        grouped = scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), enable_gqa=True)
        parts = [attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(7), slice(7, None))]
        return packed + grouped.transpose(1, 2) + merge([p[0] for p in parts], [p[1] for p in parts])[0]

    inputs = qkv(device, kv_heads=2)
    torch.testing.assert_close(
        with_gradients(compile_whole(function), *inputs), with_gradients(function, *inputs)
    )


def test_a_compiled_step_appends_to_the_cache(device):
    new, (_, *caches) = qkv(device, queries=1), qkv(device)
    lengths, angles = torch.tensor([3, 7], device=device), torch.rand(19, 4, device=device)

    def step(function, *rotary):
        copies = [cache.clone() for cache in caches]
        return function(new[0], *copies, *new[1:], *rotary, cache_seqlens=lengths), copies

    compiled, rotary = compile_whole(flash_attn_with_kvcache), (angles.cos(), angles.sin())
    assert_same(step(compiled), step(flash_attn_with_kvcache))
    # The compiler may fuse the rotation's arithmetic, which then rounds differently.
    torch.testing.assert_close(step(compiled, *rotary), step(flash_attn_with_kvcache, *rotary))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_on_other_shapes(device, strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, causal=True)

    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    program = torch.export.export(Model(), qkv(device), dynamic_shapes=(sizes,) * 3, strict=strict)
    assert torch.ops.regard.forward.default in [node.target for node in program.graph.nodes]
    inputs = qkv(device, batch=3, queries=40)
    assert_same(with_gradients(program.module(), *inputs), with_gradients(Model(), *inputs))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"alibi_slopes": torch.zeros(4, device="meta")}, ValueError, "alibi_slopes is on meta"),
        ({"scale": torch.tensor(0.5, requires_grad=True)}, TypeError, "scale is tensor"),
        ({"window": (3.0, 0)}, TypeError, "window_left is 3.0"),
        ({"q": torch.zeros(19, 16)}, ValueError, "q has shape"),
        ({"sinks": torch.zeros(5)}, ValueError, "sinks has shape"),
    ],
)
def test_a_compiled_call_refuses_what_an_eager_one_does(change, error, words):
    for function in (attention, torch.compile(attention, backend="aot_eager")):
        with pytest.raises(error, match=words):
            function(**dict(zip("qkv", qkv("cpu"), strict=True)) | change)


def test_the_operator_refuses_a_tensor_without_data():
    tensors = dict(zip("qkv", qkv("cpu"), strict=True)) | {"sinks": torch.zeros(4, device="meta")}
    with pytest.raises(ValueError, match="sinks is on meta"):
        torch.ops.regard.forward(*OPERATORS["forward"].flatten({}, tensors))


def test_functionalize(device):
    def function(q, k, v):
        return attention(q.clone().mul_(2), k, v, causal=True)

    def gradient(function):
        return torch.func.grad(lambda *inputs: function(*inputs).sin().sum())

    inputs, functionalize = qkv(device), torch.func.functionalize
    assert_same(functionalize(function)(*inputs), function(*inputs))
    assert_same(functionalize(gradient(function))(*inputs), gradient(function)(*inputs))
    assert_same(gradient(functionalize(function))(*inputs), gradient(function)(*inputs))


def test_symbolic_tracing(device):
    def function(q, k, v):
        out, lse = attention(q, k, v, window=(q.shape[1] // 2, None), return_lse=True)
        return scaled_dot_product_attention(out, k, v, scale=q.shape[-1] ** -1) + lse.mT[..., None]

    inputs = qkv(device)
    assert_same(with_gradients(torch.fx.symbolic_trace(function), *inputs), with_gradients(function, *inputs))


def test_compiled_autograd_takes_an_eager_call(device):
    inputs = qkv(device)
    with torch._dynamo.compiled_autograd._enable(partial(torch.compile, backend="aot_eager")):
        compiled = with_gradients(attention, *inputs)
    assert_same(compiled, with_gradients(attention, *inputs))


def test_opcheck(device):
    tensors = dict(zip(("q", "k", "v", "bias", "sinks"), inputs_for(device), strict=True))
    options = {"causal": True, "window_left": 7, "deterministic": True}
    learning = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    torch.library.opcheck(torch.ops.regard.forward, OPERATORS["forward"].flatten(options, learning))

    out, lse, stats = torch.ops.regard.forward(*OPERATORS["forward"].flatten(options, tensors))
    tensors |= {"out": out, "stats": stats, "dout": torch.randn_like(out), "dlse": torch.randn_like(lse)}
    torch.library.opcheck(
        torch.ops.regard.backward,
        OPERATORS["backward"].flatten(
            options, tensors, [name for name in GRADIENTS if GRADIENTS[name] in tensors]
        ),
    )


def test_meta_tensors_give_shapes():
    out, lse = attention(*qkv("meta", torch.float16), return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (
        (2, 19, 4, 16),
        torch.float16,
        (2, 4, 19),
        torch.float32,
    )


@pytest.mark.parametrize("wrap", [lambda function: function, compile_whole], ids=["eager", "compiled"])
def test_autocast_converts_q_k_and_v_but_not_a_float32_bias(device, wrap):
    def automatic(q, k, v, bias):
        with torch.autocast(device, torch.bfloat16):
            return attention(q, k, v.half(), bias=bias)

    def by_hand(q, k, v, bias):
        return attention(q.bfloat16(), k.bfloat16(), v.half().bfloat16(), bias=bias)

    inputs = inputs_for(device)[:4]
    assert_same(with_gradients(wrap(automatic), *inputs), with_gradients(by_hand, *inputs))


def test_selective_checkpointing_can_keep_attention(device):
    def policy(context, operator, *arguments, **keywords):
        kept = operator is torch.ops.regard.forward.default
        return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    checkpointed = partial(checkpoint, with_many_options, use_reentrant=False, context_fn=contexts)
    inputs = inputs_for(device)
    assert_same(seeded(checkpointed, *inputs), seeded(with_many_options, *inputs))


MAPPED_AXES = {
    "qkv": (0, 0, 0, None, None),
    "q alone, on an inner axis": (2, None, None, None, None),
    "bias": (None, None, None, 0, None),
    "everything": (0, 1, 0, 3, 0),
}


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize("learned", [(0, 1, 2), (0, 3, 4)], ids=["qkv learn", "bias and sinks learn"])
@pytest.mark.parametrize("axes", MAPPED_AXES.values(), ids=MAPPED_AXES)
def test_vmap_of_grad_equals_a_loop(device, axes, learned, layout):
    def loss(q, k, v, bias, sinks):
        q, k, v = (torch.einsum(f"bshd->{layout}", tensor) for tensor in (q, k, v))
        lengths = torch.tensor([19, 5, 11], device=device)
        out, lse = attention(
            q, k, v, layout=layout, bias=bias, sinks=sinks, seqlens_kv=lengths, return_lse=True
        )
        return out.sin().mean() + lse.mean()

    samples = [inputs_for(device) for _ in range(2)]
    samples[1] = [a if axis is None else b for a, b, axis in zip(*samples, axes, strict=True)]
    stacked = [
        a if axis is None else torch.stack([a, b], axis) for a, b, axis in zip(*samples, axes, strict=True)
    ]
    gradients, losses = torch.vmap(torch.func.grad_and_value(loss, learned), axes)(*stacked)
    for n, sample in enumerate(samples):
        leaves = [tensor.detach().requires_grad_() for tensor in sample]
        expected = loss(*leaves)
        torch.testing.assert_close(losses[n], expected)
        expected_gradients = torch.autograd.grad(expected, [leaves[index] for index in learned])
        torch.testing.assert_close([gradient[n] for gradient in gradients], list(expected_gradients))


@pytest.mark.parametrize("wrap", [lambda function: function, compile_whole], ids=["eager", "compiled"])
def test_backward_through_vmap(device, wrap):
    def masked(q, k, v, mask):
        return attention(q, k, v, mask=mask)

    masks = torch.rand(3, 2, 1, 19, 19, device=device) < 0.8
    inputs = [tensor.unflatten(0, (3, 2)) for tensor in qkv(device, batch=6)]
    mapped = wrap(lambda *inputs: torch.vmap(masked)(*inputs, masks))
    whole = with_gradients(lambda *inputs: masked(*(t.flatten(0, 1) for t in (*inputs, masks))), *inputs)
    assert_same([t.flatten() for t in with_gradients(mapped, *inputs)], [t.flatten() for t in whole])


def test_per_sample_gradients_compile(device):
    gradients = torch.vmap(torch.func.grad(lambda *inputs: attention(*inputs, causal=True).sin().sum()))
    inputs = [tensor[:, None] for tensor in qkv(device)]
    assert_same(compile_whole(gradients)(*inputs), gradients(*inputs))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_its_randomness_setting(device, randomness):
    inputs = [tensor.expand(2, *tensor.shape) for tensor in qkv(device)]
    first, second = torch.vmap(partial(attention, dropout_p=0.5), randomness=randomness)(*inputs)
    assert torch.equal(first, second) == (randomness == "same")


def test_vmap_over_queries_shares_the_pages(device):
    _, *pools = qkv(device, batch=4, queries=5)
    pages = {"page_table": torch.tensor([[3, 0], [1, 2]]), "seqlens_kv": torch.tensor([7, 10])}
    function = partial(attention, k=pools[0], v=pools[1], **{n: t.to(device) for n, t in pages.items()})
    queries = torch.randn(3, 2, 1, 4, 16, device=device)
    torch.testing.assert_close(torch.vmap(function)(queries), torch.stack(list(map(function, queries))))


def test_vmap_over_no_entries_where_it_must_loop(device):
    q, k, v = qkv(device, torch.float16, grad=True)
    sinks, state = torch.zeros(0, 4, device=device), torch.tensor([1, 2], device=device)

    def function(sinks):
        return attention(q, k, v, sinks=sinks, dropout_p=0.5, rng_state=state, return_lse=True)

    out, lse = torch.vmap(function)(sinks)
    assert_same((out, lse), (q.new_empty(0, *q.shape), sinks.new_empty(0, 2, 4, 19)))
    assert_same(torch.autograd.grad(out.sum(), k)[0], torch.zeros_like(k))
    assert torch.vmap(torch.func.hessian(lambda sinks: function(sinks)[1].sum()))(sinks).shape == (0, 4, 4)


def test_integers_beyond_int64_saturate_as_in_eager_mode():
    inputs, function = qkv("cpu"), partial(attention, window=(2**70, 1), max_seqlen_q=2**63)
    assert_same(compile_whole(function)(*inputs), function(*inputs))
    assert_same(torch.func.functionalize(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("function", [attention, scaled_dot_product_attention])
def test_a_scale_from_numpy_compiles(function):
    def scaled(q, k, v):
        return function(q, k, v, scale=1 / np.sqrt(q.shape[-1] + 1))

    inputs = qkv("cpu")
    assert_same(compile_whole(scaled)(*inputs), scaled(*inputs))


def test_a_compiled_call_follows_numpy_scalars_that_change():
    inputs, compiled = qkv("cpu"), torch.compile(attention, backend="aot_eager")
    for n in (1, 2):
        options = {"scale": np.float32(n), "window": (np.int64(n), None), "causal": np.bool_(n == 1)}
        assert_same(compiled(*inputs, **options), attention(*inputs, **options))


@pytest.mark.parametrize("function", [attention, scaled_dot_product_attention, flash_attn_with_kvcache])
def test_a_tensor_may_outlive_its_transform(device, function):
    q, k, v = qkv(device)
    kept = []
    torch.func.grad(lambda x: kept.append(x * 2) or x.sum())(q)
    with torch.no_grad():
        assert_same(function(kept[0], k, v), function(q * 2, k, v))


def test_jacrev(device):
    q, k, v = qkv(device, batch=1, queries=3, heads=1, dim=4)
    function = partial(attention, k=k, v=v, causal=True)
    torch.testing.assert_close(
        torch.func.jacrev(function)(q), torch.autograd.functional.jacobian(function, q)
    )
