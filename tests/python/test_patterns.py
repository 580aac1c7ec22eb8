"""Block-sparse masks, relative biases and score functions, under the frameworks' transforms."""

from functools import partial

import pytest
import torch
from jax_support import assert_alike, jax, saved_and_loaded
from jax_support import with_gradients as with_jax_gradients
from score_functions import block_keywords, every_pattern
from support import assert_same, qkv, with_gradients
from torch.utils.flop_counter import FlopCounterMode

import regard.jax
from regard.torch import attention

LEARNED = ("q", "k", "v", "relative_bias", "score_floats")
FIRST_ORDER = {"relative_bias": torch.zeros(37), "score_function": "score"}


def patterned(device):
    """A function of the learned inputs, and those."""
    call = dict(zip("qkv", qkv("cpu", keys=140), strict=True)) | every_pattern(2, 4, 19, 140)
    call = {name: value.to(device) if torch.is_tensor(value) else value for name, value in call.items()}

    def function(*learned):
        return attention(**call | dict(zip(LEARNED, learned, strict=True)), deterministic=True)

    return function, [call[name] for name in LEARNED]


def patterned_arrays():
    tensors = dict(zip("qkv", qkv("cpu", keys=140), strict=True)) | every_pattern(2, 4, 19, 140)
    function = partial(regard.jax.attention, score_function=tensors.pop("score_function"))
    return with_jax_gradients(function), {name: tensor.numpy() for name, tensor in tensors.items()}


def test_compiled(device):
    function, inputs = patterned(device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_exported_and_saved(tmp_path):
    function, inputs = patterned("cpu")
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, *inputs: function(*inputs)})()
    torch.export.save(torch.export.export(model, tuple(inputs)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_same(with_gradients(loaded, *inputs), with_gradients(function, *inputs))


@pytest.mark.parametrize("mapped", ["q", "relative_bias", "score_floats"])
def test_vmap_of_grad_is_a_loop(device, mapped):
    function, inputs = patterned(device)
    place = LEARNED.index(mapped)

    def gradients(one):
        return torch.func.grad(lambda inputs: function(*inputs).sin().sum())(
            [*inputs[:place], one, *inputs[place + 1 :]]
        )

    stack = torch.randn(3, *inputs[place].shape, device=device)
    looped = [torch.stack(parts) for parts in zip(*map(gradients, stack), strict=True)]
    torch.testing.assert_close(torch.vmap(gradients)(stack), looped)


def test_autocast_leaves_the_tables_in_float32(device):
    function, inputs = patterned(device)
    with torch.autocast(device, torch.bfloat16):
        out = function(*inputs)
    assert_same(out, function(*(tensor.bfloat16() for tensor in inputs[:3]), *inputs[3:]))


def test_flops_are_those_of_dense_attention():
    function, inputs = patterned("cpu")
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    assert counter.get_total_flops() == 4 * 2 * 4 * 19 * 140 * 16


def test_a_block_sparse_mask_has_every_derivative(device):
    masks = torch.rand(1, 128, 128, device=device) < 0.7
    first = torch.zeros(1, 1, 1, 1, dtype=torch.int32, device=device)
    q, k, v = qkv(device)

    def derivatives(**mask):
        gradient = torch.func.grad(lambda q: attention(q, k, v, **mask).square().sum())
        return torch.func.jvp(gradient, (q,), (k,))

    found = derivatives(block_indices=first, block_mask_indices=first, block_masks=masks)
    torch.testing.assert_close(found, derivatives(mask=masks[0, :19, :19]))


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_other_derivatives_are_refused(name):
    q, k, v = qkv("cpu", grad=True)
    function = partial(attention, k=k, v=v, **{name: FIRST_ORDER[name]})
    with pytest.raises(NotImplementedError, match=f"with {name} has no forward-mode or second"):
        torch.func.jvp(function, (q,), (k,))
    (dq,) = torch.autograd.grad(function(q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"with {name} has no forward-mode or second"):
        dq.sum().backward()


def test_a_tangent_of_the_table_alone_is_refused():
    table, inputs = FIRST_ORDER["relative_bias"], qkv("cpu")
    with pytest.raises(NotImplementedError, match="with relative_bias has no forward-mode"):
        torch.func.jvp(lambda table: attention(*inputs, relative_bias=table), (table,), (table,))


@pytest.mark.parametrize("mapped", ["block_indices", "block_mask_indices"])
def test_vmap_over_one_list_of_a_single_sequence(device, mapped):
    tensors = qkv(device, batch=1, keys=140)
    lists = {name: tensor.to(device) for name, tensor in block_keywords(1, 4, 19, 140).items()}

    def run(one):
        return attention(*tensors, **lists | {mapped: one})

    stack = torch.stack([lists[mapped]] * 2)
    assert_same(torch.vmap(run)(stack), torch.stack([run(one) for one in stack]))


def test_jax_exports_them(platform):
    run, arrays = patterned_arrays()
    assert_alike(saved_and_loaded(run, arrays, platform=platform)(arrays), run(arrays))


@pytest.mark.parametrize("mapped", ["q", "relative_bias", "score_floats", "block_masks"])
def test_jax_vmap_is_a_loop(platform, mapped):
    run, arrays = patterned_arrays()
    stack = jax.numpy.stack([arrays[mapped], arrays[mapped][::-1]])
    looped = jax.tree.map(
        lambda *parts: jax.numpy.stack(parts), *(run(arrays | {mapped: one}) for one in stack)
    )
    assert_alike(jax.vmap(lambda one: run(arrays | {mapped: one}))(stack), looped)


def test_jax_refuses_other_derivatives(platform):
    inputs, table = [tensor.numpy() for tensor in qkv("cpu")], FIRST_ORDER["relative_bias"].numpy()

    def loss(table):
        return (regard.jax.attention(*inputs, relative_bias=table) ** 2).sum()

    for derivative in (jax.jacfwd(loss), jax.grad(lambda table: jax.grad(loss)(table).sum())):
        with pytest.raises(NotImplementedError, match="with relative_bias has no forward-mode or second"):
            derivative(table)
    with pytest.raises(NotImplementedError, match="with score_function has no forward-mode or second"):
        jax.jvp(partial(regard.jax.attention, score_function="score"), inputs, inputs)
