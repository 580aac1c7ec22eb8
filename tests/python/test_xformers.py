"""`regard.xformers`, beside PyTorch's attention with each mask written out."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, qkv, with_gradients

from regard.xformers.ops import fmha, memory_efficient_attention
from regard.xformers.ops.fmha import attn_bias as masks


def blocks():
    return masks.BlockDiagonalMask.from_seqlens([1, 3], [2, 4])


# What each of 4 queries sees of 6 keys.
MASKS = {
    "x..... xx.... xxx... xxxx..": masks.LowerTriangularMask,
    "xxx... xxxx.. xxxxx. xxxxxx": masks.LowerTriangularFromBottomRightMask,
    ".xx... ..xx.. ...xx. ....xx": lambda: masks.LowerTriangularFromBottomRightMask().make_local_attention(2),
    ".xxxx. ..xxxx ...xxx ....xx": lambda: masks.LocalAttentionFromBottomRightMask(1, 2),
    "xx.... ..xxxx ..xxxx ..xxxx": blocks,
    "x..... ..x... ..xx.. ..xxx.": lambda: blocks().make_causal(),
    "xx.... ..xx.. ..xxx. ..xxxx": lambda: blocks().make_causal_from_bottomright(),
    "x..... ..x... ..xx.. ...xx.": lambda: blocks().make_local_attention(2),
    "xx.... ..xx.. ...xx. ....xx": lambda: blocks().make_local_attention_from_bottomright(2),
}


def stock(q, k, v, bias=None, **keywords):
    wide = (tensor.double().movedim(1, -2) for tensor in (q, k, v))
    out = F.scaled_dot_product_attention(*wide, None if bias is None else bias.double(), **keywords)
    return out.movedim(-2, 1).float()


@pytest.mark.parametrize("picture", MASKS)
def test_masks(device, picture):
    mask, inputs = MASKS[picture]().to(device), qkv(device, batch=1, queries=4, keys=6)
    bias = torch.tensor(
        [[0 if key == "x" else -math.inf for key in row] for row in picture.split()], device=device
    )
    assert_same(mask.materialize((2, 4, 6), device=device), bias.expand(2, 4, 6))
    actual = with_gradients(partial(memory_efficient_attention, attn_bias=mask, scale=0.3), *inputs)
    torch.testing.assert_close(actual, with_gradients(partial(stock, bias=bias, scale=0.3), *inputs))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [((), ()), ((3,), (3,)), ((2, 3), (2, 3)), ((2, 3), (2, 1))])
def test_each_rank_with_a_learned_bias(device, heads, kv_heads, causal):
    q, (k, v) = torch.randn(2, 4, *heads, 8, device=device), torch.randn(2, 2, 6, *kv_heads, 8, device=device)
    bias = torch.randn(2, *heads, 4, 6, device=device)

    def run(function, form, q, k, v, bias):
        bias = form(masks.LowerTriangularMask().add_bias(bias)) if causal else bias
        return function(q, k.expand(2, 6, *heads, 8), v.expand(2, 6, *heads, 8), bias)

    ours = partial(run, memory_efficient_attention, lambda mask: mask)
    theirs = partial(run, stock, lambda mask: mask.materialize(bias.shape, device=device))
    torch.testing.assert_close(with_gradients(ours, q, k, v, bias), with_gradients(theirs, q, k, v, bias))


def test_lists_of_batches_are_packed_and_split(device):
    batches = [torch.randn(batch, tokens, 2, 8, device=device) for batch, tokens in ((2, 5), (3, 2))]
    mask, x = fmha.BlockDiagonalMask.from_tensor_list(batches)
    torch.testing.assert_close(
        mask.split(memory_efficient_attention(x, x, x, mask)), [stock(b, b, b) for b in batches]
    )
    keys = [batch[:, 1:] for batch in batches]
    mask, q, k, v = fmha.BlockDiagonalMask.from_tensor_lists_qkv(batches, keys, keys)
    assert_same(mask.split_kv(k), keys)
    actual = mask.split_queries(memory_efficient_attention(q, k, v, mask))
    torch.testing.assert_close(actual, list(map(stock, batches, keys, keys)))


def test_the_result_is_contiguous_and_of_the_type_asked_for(device):
    x = torch.randn(2, 3, 5, 8, dtype=torch.float16, device=device).transpose(1, 2)
    with torch.autocast(device, torch.bfloat16):
        out = memory_efficient_attention(x, x, x)
    assert (out.dtype, out.is_contiguous()) == (torch.float16, True)
    assert memory_efficient_attention(x, x, x, output_dtype=torch.float32).dtype == torch.float32
    assert not memory_efficient_attention(x, x, x, p=1.0).any()


@pytest.mark.parametrize("mask", [masks.LowerTriangularMask, blocks])
def test_it_compiles_to_one_graph(mask):
    run, inputs = (
        partial(memory_efficient_attention, attn_bias=mask().to("cpu")),
        qkv("cpu", batch=1, queries=4, keys=6),
    )
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_same(with_gradients(compiled, *inputs), with_gradients(run, *inputs))


class EverySecondKey(masks.LowerTriangularMask):
    def materialize(self, shape, dtype=torch.float32, device="cpu"):
        return super().materialize(shape, dtype, device) + (torch.arange(shape[-1]) % 2 == 0).log()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"op": ("cutlass", None)}, ValueError, "op is"),
        ({"attn_bias": "causal"}, TypeError, "attn_bias is 'causal'"),
        ({"attn_bias": torch.ones(19, 19, dtype=torch.bool)}, TypeError, "attn_bias"),
        (
            {"attn_bias": blocks()},
            ValueError,
            r"query has shape \[2, 19, 4, 16\]; the mask needs \[1, 4, ...\]",
        ),
        (
            {"attn_bias": masks.LowerTriangularFromBottomRightLocalAttentionMask(0)},
            ValueError,
            "window_size is 0",
        ),
        ({"attn_bias": EverySecondKey()}, TypeError, "attn_bias has type EverySecondKey"),
        ({"p": 2.0}, ValueError, r"\bp is 2"),
    ],
)
def test_what_it_cannot_honour_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        memory_efficient_attention(*qkv("cpu"), **keywords)
