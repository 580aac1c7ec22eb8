import pytest
import torch
from support import assert_same, qkv, revealing_inputs
from torch.utils.checkpoint import checkpoint

from regard.torch import attention, dropout_mask


@pytest.mark.parametrize("p", [0.001, 0.3, 0.999, 1.0])
def test_every_back_end_drops_what_dropout_mask_says(backend, p):
    name, device = backend
    state = torch.tensor([-(2**62) - 5, 2**40 + 3], device=device)
    zeros, identity = revealing_inputs(device, torch.bfloat16, 72)
    out = attention(zeros, zeros, identity, dropout_p=p, rng_state=state, backend=name)
    assert_same(out.transpose(1, 2).cpu() > 0, dropout_mask((2, 3, 72, 72), p, state.cpu()))


@pytest.mark.parametrize("p", [0.0, 0.002, 0.1, 0.5, 1.0])
def test_elements_drop_with_probability_p(device, p):
    kept = dropout_mask((2, 2, 512, 512), p, torch.tensor([1, 2], device=device))
    assert abs(1 - kept.double().mean() - p) <= 5 * (p * (1 - p) / kept.numel()) ** 0.5


def test_a_mask_is_the_corner_of_any_larger_one(device):
    state = torch.tensor([3, 4], device=device)
    assert_same(
        dropout_mask((1, 2, 5, 19), 0.5, state), dropout_mask((2, 3, 40, 40), 0.5, state)[:1, :2, :5, :19]
    )


def test_manual_seed_decides_the_masks(device):
    def two_calls():
        torch.manual_seed(7)
        inputs = qkv(device)
        return [attention(*inputs, dropout_p=0.5) for _ in range(2)]

    first, second = two_calls()
    assert not torch.equal(first, second)
    assert_same(two_calls(), [first, second])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(device, reentrant):
    zeros, v = revealing_inputs(device, torch.float32, 48)
    out = checkpoint(
        lambda v: attention(zeros, zeros, v, dropout_p=0.5), v.requires_grad_(), use_reentrant=reentrant
    )
    out.backward(v.detach())
    torch.testing.assert_close(v.grad, out.transpose(1, 3))


@pytest.mark.parametrize(
    ("shape", "p", "state", "error", "message"),
    [
        ((4, 4), 0.5, [0, 0], ValueError, "shape is"),
        ((1, 1, 4, 4), -0.1, [0, 0], ValueError, "p is -0.1"),
        ((1, 1, 4, 4), 0.5, [0.0, 0.0], TypeError, "rng_state"),
        ((1, 1, 4, 4), 0.5, [0], ValueError, "rng_state"),
    ],
)
def test_dropout_mask_refuses_bad_input(shape, p, state, error, message):
    with pytest.raises(error, match=message):
        dropout_mask(shape, p, torch.tensor(state))
