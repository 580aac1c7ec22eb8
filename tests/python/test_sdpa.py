"""`scaled_dot_product_attention`, beside PyTorch's own function."""

import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from regard.torch import scaled_dot_product_attention

# The leading axes of query, key, value and the mask, and any keywords.
CASES = {
    "no leading axes": ((), (), (), (), {}),
    "one leading axis": ((3,), (3,), (3,), (3,), {"scale": 0.1}),
    "batch and heads": (
        (2, 3),
        (2, 3),
        (2, 3),
        (2, 1),
        {"scale": torch.tensor(0.2), "dropout_p": torch.tensor(0.0)},
    ),
    "shared keys": ((2, 3), (1, 1), (), (), {}),
    "shared queries": ((1,), (2, 3), (2, 1), (3,), {}),
    "grouped": ((2, 6), (2, 2), (2, 2), (6,), {"enable_gqa": True}),
    "grouped unevenly": ((2, 12), (1, 2), (2, 3), (2, 1), {"enable_gqa": True}),
    "five axes": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 1), {}),
    "a mask for part of the batch": ((2, 3, 2), (2, 1, 2), (2, 1, 2), (2, 1, 2), {}),
    "six axes": ((2, 1, 3, 2), (2, 2, 3, 2), (3, 2), (2, 1, 1), {}),
}


def in_float64(*inputs, **keywords):
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*wide, **keywords).float()


@pytest.mark.parametrize("masking", ["causal", "boolean", "additive"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_matches_pytorch(device, case, masking):
    *leading, keywords = case
    last_axes = ((5, 8), (9, 8), (9, 12), (5, 9))
    *inputs, noise = (torch.randn(*a, *b, device=device) for a, b in zip(leading, last_axes, strict=True))
    if masking == "additive":
        inputs.append(noise)
    else:
        keywords = keywords | ({"is_causal": True} if masking == "causal" else {"attn_mask": noise > -0.5})
    actual, expected = (
        with_gradients(partial(function, **keywords), *inputs)
        for function in (scaled_dot_product_attention, in_float64)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_causal_bias_objects(device, bias, diagonal):
    inputs = [torch.randn(2, 3, tokens, 8, device=device) for tokens in (5, 9, 9)]
    mask = torch.ones(5, 9, dtype=torch.bool, device=device).tril(diagonal)
    torch.testing.assert_close(scaled_dot_product_attention(*inputs, bias(5, 9)), in_float64(*inputs, mask))


@pytest.mark.parametrize(("leading", "keys"), [((2, 0, 2), (2, 0, 2)), ((2, 0), (1, 1))])
def test_empty_results_give_gradients_of_zero(leading, keys):
    inputs = (
        torch.randn(*leading, 5, 8),
        torch.randn(*keys, 9, 8),
        torch.randn(*leading, 9, 8),
        torch.randn(5, 9),
    )
    out, *gradients = with_gradients(scaled_dot_product_attention, *inputs)
    assert out.shape == inputs[0].shape
    torch.testing.assert_close(gradients, list(map(torch.zeros_like, inputs)))


def test_it_has_pytorchs_arguments():
    stock = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(scaled_dot_product_attention).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY) for p in ours] == [(a.name, a.kwarg_only) for a in stock]


def test_what_it_cannot_do_is_refused_by_name():
    query, key = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8)
    with pytest.raises(ValueError, match="enable_gqa=False"):
        scaled_dot_product_attention(query, key, key)
    with pytest.raises(ValueError, match="attn_mask"):
        scaled_dot_product_attention(key[0], key[0], key[0], torch.zeros(2, 2, 5, 5))
    with pytest.raises(ValueError, match=r"attn_mask has shape \[5, 3\]"):
        scaled_dot_product_attention(key, key, key, torch.zeros(5, 3))
    with pytest.raises(ValueError, match="attn_mask"):
        scaled_dot_product_attention(key, key, key, torch.zeros(1, 2, 2, 5, 5))
    with pytest.raises(ValueError, match=r"attn_mask .* must broadcast to \[1, 2, 2, 5, 5\]"):
        scaled_dot_product_attention(*[key[None]] * 3, torch.zeros(3, 1, 1, 5, 5))
    with pytest.raises(TypeError, match="attn_mask has type list"):
        scaled_dot_product_attention(key, key, key, [True])
    with pytest.raises(TypeError, match=r"query has type float64; .* bool for a mask$"):
        scaled_dot_product_attention(key.double(), key, key)
    with pytest.raises(TypeError, match="scale is tensor"):
        scaled_dot_product_attention(key, key, key, scale=torch.tensor(0.5, requires_grad=True))
    with pytest.raises(TypeError, match="key must be a dense tensor"):
        scaled_dot_product_attention(key, torch.nested.nested_tensor(list(key[0]), layout=torch.jagged), key)
