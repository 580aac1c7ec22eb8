"""Forward-mode and second derivatives in PyTorch, against its own autograd on the oracle in float64."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from calls import calls
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import unfused
from support import assert_same, fixed_dout, qkv, with_gradients
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from regard.flash_attn import flash_attn_func
from regard.torch import attention, scaled_dot_product_attention

MOVED = ("q", "k", "v", "bias", "sinks")


def assert_near(actual, expected):
    """For float32 against float64. `regard check` holds each back end to the accuracy rule."""
    for ours, right in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        size = float(right.abs().max()) if right.numel() else 0
        torch.testing.assert_close(ours.cpu().double(), right, rtol=0, atol=2e-5 * max(size, 1))


def exact(**call):
    steps = unfused(**{name: x.cpu() if torch.is_tensor(x) else x for name, x in call.items()})
    return steps.out, steps.lse


def fused(**call):
    return attention(**call, return_lse=True)


def widened(tensors):
    return tuple(tensor.detach().cpu().double() for tensor in tensors)


def loss_of(out, lse):
    """Its gradients for out and lse depend on them, as a real loss's do."""
    return (out.sin() * fixed_dout(out)).sum() + lse.masked_fill(lse.isinf(), 0).cos().sum()


def dot(left, right):
    return sum((a * b).sum() for a, b in zip(left, right, strict=True))


def each_input(inputs):
    return tuple(range(len(inputs)))


def forward_mode(function, inputs, tangents):
    return jvp(function, inputs, tangents)[1]


def dual_numbers(function, inputs, tangents):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, inputs, tangents))
        return [
            torch.zeros_like(x) if tangent is None else tangent
            for x, tangent in map(forward_ad.unpack_dual, results)
        ]


def backward_of_backward(function, inputs, tangents):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    first = torch.autograd.grad(loss_of(*function(*leaves)), leaves, create_graph=True)
    return torch.autograd.grad(first, leaves, tangents)


def grad_of_grad(function, inputs, tangents):
    first = grad(lambda *inputs: loss_of(*function(*inputs)), each_input(inputs))
    return grad(lambda *inputs: dot(first(*inputs), tangents), each_input(inputs))(*inputs)


def forward_over_backward(function, inputs, tangents):
    return jvp(grad(lambda *inputs: loss_of(*function(*inputs)), each_input(inputs)), inputs, tangents)[1]


def backward_through_jvp(function, inputs, tangents):
    def loss(inputs, tangents):
        results, moved = jvp(function, inputs, tangents)
        return loss_of(*results) * loss_of(*moved)

    return grad(loss, (0, 1))(inputs, tangents)


def backward_through_dual_numbers(function, inputs, tangents):
    leaves = [tensor.detach().requires_grad_() for tensor in (*inputs, *tangents)]
    moved = dual_numbers(function, leaves[: len(inputs)], leaves[len(inputs) :])
    return torch.autograd.grad(loss_of(*moved), leaves)


def hvp(function, inputs, tangents):
    """It differentiates three times, but the last is linear."""
    return functional.hvp(lambda *inputs: loss_of(*function(*inputs)), inputs, tangents)[1]


def forward_over_tangents(function, inputs, tangents):
    return jvp(lambda *tangents: jvp(function, inputs, tangents)[1], tangents, inputs)[1]


WAYS = [
    forward_mode,
    dual_numbers,
    backward_of_backward,
    grad_of_grad,
    forward_over_backward,
    backward_through_jvp,
    backward_through_dual_numbers,
    hvp,
    forward_over_tangents,
]


def compare(way, call, names):
    inputs = tuple(call[name] for name in names)
    tangents = tuple(torch.randn(tensor.shape).to(tensor) for tensor in inputs)

    def of(function):
        return lambda *inputs: function(**call | dict(zip(names, inputs, strict=True)))

    assert_near(way(of(fused), inputs, tangents), way(of(exact), widened(inputs), widened(tangents)))


def with_many_options(device):
    call = dict(zip("qkv", qkv(device, keys=23, kv_heads=2), strict=True))
    call |= {"bias": torch.randn(4, 19, 23).to(device), "sinks": torch.randn(4).to(device)}
    state = torch.tensor([3, 4], device=device)
    return call | {"causal": True, "softcap": 2.0, "dropout_p": 0.2, "rng_state": state}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_differentiate(device, way):
    compare(way, with_many_options(device), MOVED)


@pytest.mark.parametrize("name", MOVED)
@pytest.mark.parametrize("way", [dual_numbers, backward_of_backward])
def test_one_input_moves_alone(device, way, name):
    compare(way, with_many_options(device), [name])


@settings(max_examples=60)
@given(data=st.data())
def test_the_reference_on_any_legal_call(data):
    call = dict(data.draw(calls("cpu")))
    assume("page_table" not in call)
    call = {name: x.float() if name in MOVED else x for name, x in call.items()} | {"backend": "reference"}
    way = data.draw(st.sampled_from([forward_mode, backward_of_backward]))
    compare(way, call, [name for name in MOVED if name in call])


@pytest.mark.parametrize(
    "matrix",
    [
        lambda loss: hessian(loss),
        lambda loss: jacrev(jacfwd(loss)),
        lambda loss: jacrev(jacrev(loss)),
        lambda loss: lambda x: functional.hessian(loss, x, vectorize=True),
        lambda loss: partial(
            functional.hessian, loss, vectorize=True, outer_jacobian_strategy="forward-mode"
        ),
        lambda loss: lambda x: vmap(hessian(loss))(torch.stack([x, -x])),
    ],
    ids=["hessian", "reverse over forward", "reverse twice", "vectorised", "vectorised forward", "mapped"],
)
@pytest.mark.parametrize("name", ["k", "bias"])
def test_whole_hessians(device, matrix, name):
    call = dict(zip("qkv", qkv(device, batch=1, queries=3, heads=1, dim=4), strict=True))
    call["bias"] = torch.randn(1, 1, 3, 3).to(device)

    def of(function):
        return matrix(lambda x: loss_of(*function(**call | {name: x})))

    assert_near(of(fused)(call[name]), of(exact)(*widened([call[name]])))


def test_the_drop_ins_have_them_too(device):
    inputs, tangents = qkv(device), qkv(device)

    def sdpa(*inputs):
        heads_first = (tensor.transpose(1, 2) for tensor in inputs)
        return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    for way in (forward_mode, backward_of_backward):
        expected, *others = (
            way(lambda *inputs, f=f: (f(*inputs), inputs[0]), inputs, tangents)
            for f in (
                lambda *x: attention(*x, causal=True),
                lambda *x: flash_attn_func(*x, causal=True),
                sdpa,
            )
        )
        torch.testing.assert_close(others, [expected] * 2)


@pytest.mark.parametrize("way", [forward_mode, grad_of_grad])
def test_under_the_compiler(way):
    inputs, tangents = qkv("cpu"), qkv("cpu")

    def function(q, k, v):
        return attention(q, k, v, causal=True, return_lse=True)

    compiled = torch.compile(lambda *both: way(function, *both), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(inputs, tangents), way(function, inputs, tangents))


def test_an_exported_program_has_them():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v)

    inputs, tangents = qkv("cpu"), qkv("cpu")
    program = torch.export.export(Model(), inputs).module()
    assert_same(jvp(program, inputs, tangents), jvp(attention, inputs, tangents))
    assert_same(with_gradients(program, *inputs), with_gradients(attention, *inputs))


def test_derivatives_that_do_not_exist_raise(device):
    q, k, v = qkv(device)

    def loss(q, **options):
        return attention(q, k, v, **options).square().sum()

    def along(function):
        return lambda x: jvp(function, (x,), (q,))[1].sum()

    def total_gradient(function):
        return lambda x: grad(function)(x).sum()

    for outer in (along, total_gradient):
        for inner in (
            total_gradient(total_gradient(loss)),
            along(total_gradient(loss)),
            total_gradient(along(loss)),
        ):
            with pytest.raises(NotImplementedError, match=r"third derivative|of its forward-mode"):
                outer(inner)(q)
    with pytest.raises(NotImplementedError, match="of its forward-mode"):
        along(along(loss))(q)
    slopes = torch.rand(4, device=device)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        jvp(lambda slopes: loss(q, alibi_slopes=slopes), (slopes,), (slopes,))
    paged = {
        "page_table": torch.tensor([[0], [1]], device=device),
        "seqlens_kv": torch.tensor([5, 9], device=device),
    }
    with pytest.raises(ValueError, match="page_table"):
        along(lambda q: loss(q, **paged))(q)


def test_a_third_backward_raises(device):
    q, k, v = qkv(device, grad=True)
    (first,) = torch.autograd.grad(attention(q, k, v).square().sum(), q, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="third derivative"):
        (second + q).sum().backward()


def test_memory_is_linear(gpu):
    inputs, tangents = (qkv(gpu, torch.bfloat16, batch=1, queries=32768, heads=16, dim=128) for _ in range(2))

    def second(q, k, v):
        leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        first = torch.autograd.grad(attention(*leaves, causal=True), leaves, tangents[0], create_graph=True)
        return *first, *torch.autograd.grad(first, leaves, tangents)

    for run in (lambda *inputs: jvp(lambda *x: attention(*x, causal=True), inputs, tangents), second):
        torch.cuda.reset_peak_memory_stats()
        results = run(*inputs)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert extra < 8 * inputs[0].nbytes
        assert all(result.isfinite().all() for result in results)


def test_the_example_trains_as_unfused_attention_does(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/mean_flow.py"))
    ours, theirs = (example["train"](attend, 4, device) for attend in example["ATTENTIONS"].values())
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    assert ours[0] != ours[-1]


@pytest.mark.parametrize("way", [forward_mode, dual_numbers])
def test_one_pass_makes_the_results_and_their_tangents(way):
    inputs = qkv("cpu")
    with torch.profiler.profile() as profile:
        way(lambda *inputs: attention(*inputs, return_lse=True), inputs, inputs)
    passes = [event.name for event in profile.events() if event.name.startswith("regard::attention")]
    assert passes == ["regard::attention_tangent"]


def test_a_batch_of_tangents_leaves_the_results_unbatched(device):
    """Otherwise every later layer would repeat its forward pass for each tangent."""
    (q, k, v), tangents = qkv(device), torch.randn(3, 2, 19, 4, 16, device=device)

    def along(tangent):
        return jvp(lambda q: fused(q=q, k=k, v=v, causal=True), (q,), (tangent,))

    results, moved = vmap(along, out_dims=(None, 0))(tangents)
    torch.testing.assert_close((results, [stack[2] for stack in moved]), along(tangents[2]))
