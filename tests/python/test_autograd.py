"""Which derivatives are computed, and that those which do not exist raise."""

from types import SimpleNamespace

import pytest
import torch
from accuracy import LEARNED, assert_accurate, check_attention
from score_functions import GATED, score_keywords
from support import Recorder, assert_same, qkv, with_gradients
from torch.autograd.functional import jacobian

from regard.flash_attn import flash_attn_func
from regard.flex_attention import flex_attention
from regard.torch import attention, scaled_dot_product_attention
from regard.torch._launch import launch
from regard.transformer_engine.pytorch._context_parallel import attend_in_parallel


def everything_learnable(device):
    q, k, v = qkv(device)
    return {
        "q": q,
        "k": k,
        "v": v,
        "bias": torch.randn(4, 19, 19).to(device),
        "sinks": torch.randn(4).to(device),
    }


@pytest.mark.parametrize("name", LEARNED)
def test_only_the_gradients_asked_for_are_computed(device, name):
    tables = {"relative_bias": {"relative_bias": torch.randn(37)}, "score_floats": score_keywords(GATED)}
    call = everything_learnable(device) | tables.get(name, {})
    call = {key: value.to(device) if torch.is_tensor(value) else value for key, value in call.items()}
    check_attention(**call, learned=[name])
    call[name].requires_grad_()
    with Recorder() as recorder:
        attention(**call).sum().backward()
    assert [gradient.shape for gradient in recorder.calls[-1][1]] == [call[name].shape]


def test_gradients_flow_from_lse_alone(device):
    call = everything_learnable(device)
    lse = attention(**call | {"q": call["q"].requires_grad_()}, return_lse=True)[1]
    lse.sum().backward()
    assert_accurate({"dq": call["q"].grad}, call, dlse=torch.ones_like(lse))


def test_the_gradient_of_a_sum_has_no_strides(device):
    q, k, v = qkv(device, torch.bfloat16, dim=64)
    check_attention(q=q, k=k, v=v, dout=q.new_ones(()).expand_as(q), lse_gradient=False)


def test_one_tensor_may_be_q_k_and_v(device):
    x = qkv(device)[0]
    _, *parts = with_gradients(attention, x, x, x)
    torch.testing.assert_close(with_gradients(lambda x: attention(x, x, x), x)[1], sum(parts))


def test_a_change_in_place_before_backward_is_noticed(device):
    out = attention(*qkv(device, grad=True))
    out.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_slopes_have_no_gradient(device):
    out = attention(*qkv(device), alibi_slopes=torch.rand(4, device=device, requires_grad=True))
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        out.sum().backward()


def test_pages_have_no_gradient(device):
    table, lengths = torch.tensor([[0], [1]], device=device), torch.tensor([5, 9], device=device)
    out = attention(*qkv(device, grad=True), page_table=table, seqlens_kv=lengths)
    with pytest.raises(ValueError, match="page_table"):
        out.sum().backward()


def test_gradients_may_be_batched(device):
    call = {name: tensor.requires_grad_() for name, tensor in everything_learnable(device).items()}
    outputs, leaves = attention(**call, return_lse=True), (call["k"], call["sinks"])
    stacks = [torch.randn(3, *output.shape, device=device) for output in outputs]
    batched = torch.autograd.grad(outputs, leaves, stacks, retain_graph=True, is_grads_batched=True)
    each = [torch.autograd.grad(outputs, leaves, one, retain_graph=True) for one in zip(*stacks, strict=True)]
    torch.testing.assert_close(batched, tuple(map(torch.stack, zip(*each, strict=True))))


def test_a_vectorised_jacobian(device):
    inputs = qkv(device, batch=1, queries=3, heads=1, dim=4)
    torch.testing.assert_close(jacobian(attention, inputs, vectorize=True), jacobian(attention, inputs))


def test_the_gradient_of_a_sign_is_zero(device):
    inputs = qkv(device)
    _, *gradients = with_gradients(lambda *inputs: attention(*inputs).sgn(), *inputs)
    assert_same(gradients, list(map(torch.zeros_like, inputs)))


def test_the_deterministic_switches_are_read_on_each_call(monkeypatch):
    def deterministic(**options):
        with Recorder() as recorder:
            attention(*qkv("cpu"), **options)
        return recorder.calls[0][0]["deterministic"]

    monkeypatch.setenv("REGARD_DETERMINISTIC", "1")
    assert (deterministic(), deterministic(deterministic=False)) == (True, False)
    monkeypatch.setenv("REGARD_DETERMINISTIC", "0")
    assert (deterministic(), deterministic(deterministic=True)) == (False, True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert deterministic()


def test_the_switches_reach_a_call_that_needs_no_gradient(monkeypatch):
    monkeypatch.setenv("REGARD_DETERMINISTIC", "1")
    monkeypatch.setattr("regard.torch._autograd.launch", lambda operation, options, *rest: [options])
    assert attention(*qkv("cpu"))["deterministic"]


def _through_context_parallelism(q, k, v):
    alone = SimpleNamespace(size=lambda: 1)
    options = {"layout": "bshd"}
    return attend_in_parallel([alone, alone], "a2a+p2p", options, {"q": q, "k": k, "v": v}, False)


@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.parametrize(
    "function", [flex_attention, scaled_dot_product_attention, flash_attn_func, _through_context_parallelism]
)
def test_the_switches_reach_the_drop_ins(monkeypatch, function, wanted):
    seen = []

    def spy(operation, options, *rest):
        seen.append(options["deterministic"])
        return launch(operation, options, *rest)

    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: wanted)
    monkeypatch.setattr("regard.torch._autograd.launch", spy)
    function(*torch.randn(3, 1, 4, 4, 16, dtype=torch.bfloat16))
    assert seen == [wanted]


def test_deterministic_backward_repeats_after_a_call_without_it(device):
    inputs = (*qkv(device, torch.bfloat16, queries=300, kv_heads=1, dim=64), torch.randn(300, device=device))

    def run(deterministic):
        return with_gradients(
            lambda q, k, v, b: attention(q, k, v, bias=b, deterministic=deterministic), *inputs
        )

    run(False)
    first = run(True)
    for _ in range(5):
        assert_same(run(True), first)
