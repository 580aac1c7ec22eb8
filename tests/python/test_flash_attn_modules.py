"""What libraries import from FlashAttention-2 beside its attention functions."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from support import assert_same, qkv, with_gradients

from regard.flash_attn import bert_padding, flash_attn_varlen_func
from regard.flash_attn.layers import rotary
from regard.torch import attention


def test_install_makes_libraries_find_regard():
    script = """if True:
        import importlib.metadata, importlib.util, torch, regard.flash_attn
        regard.flash_attn.install()
        regard.flash_attn.install()
        import flash_attn.layers.rotary
        from flash_attn.flash_attn_interface import flash_attn_func
        assert flash_attn is regard.flash_attn and flash_attn_func is flash_attn.flash_attn_func
        assert flash_attn.layers.rotary is regard.flash_attn.layers.rotary
        assert importlib.util.find_spec("flash_attn")
        assert importlib.metadata.version("flash-attn") == flash_attn.__version__

        from transformers.utils import is_flash_attn_greater_or_equal
        assert is_flash_attn_greater_or_equal("2.7") and not is_flash_attn_greater_or_equal("3")
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_install_refuses_to_mix_two_packages(monkeypatch):
    from regard.flash_attn import install

    monkeypatch.setitem(sys.modules, "flash_attn", pytest)
    with pytest.raises(ImportError, match="already imported"):
        install()


def test_unpadding_attending_and_padding_equal_a_masked_call(device):
    real = torch.rand(2, 19, device=device) < 0.6

    def by_packing(*inputs):
        packed, indices, starts, longest, lengths = bert_padding.unpad_input(
            torch.stack(inputs, 2), real.long()
        )
        assert (starts.dtype, lengths.tolist(), longest) == (
            torch.int32,
            real.sum(1).tolist(),
            real.sum(1).max(),
        )
        out = flash_attn_varlen_func(*packed.unbind(1), starts, starts, longest, longest)
        return bert_padding.pad_input(out, indices, 2, 19)

    inputs = qkv(device)
    masked = partial(attention, mask=real[:, None, :, None] & real[:, None, None])
    torch.testing.assert_close(with_gradients(by_packing, *inputs), with_gradients(masked, *inputs))


def test_the_other_ways_to_unpad():
    x, mask = torch.arange(8).view(2, 4, 1), torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]])

    def listed(results):
        return [torch.as_tensor(result).flatten().tolist() for result in results]

    unused = torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0]])
    assert listed(bert_padding.unpad_input(x, mask, unused)) == [[0, 1, 2, 4]] * 2 + [[0, 3, 4], [3], [2, 1]]
    concatenated = bert_padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
    )
    assert listed(concatenated) == [[0, 1, 2, 4, 5]] * 2 + [[0, 1, 3, 5], [2]]
    assert listed(bert_padding.index_first_axis_residual(x, torch.tensor([1]))) == [[4, 5, 6, 7], [*range(8)]]
    with pytest.raises(ValueError, match=r"the mask has shape \[2, 3\]"):
        bert_padding.unpad_input(x, mask[:, :3])


def times(x, factors, interleaved):
    """Each pair as a complex number, times the factors [..., tokens, pairs]."""
    pairs = torch.arange(factors.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned, x = torch.complex(x[..., real], x[..., imaginary]) * factors[..., None, :], x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["one offset", "offsets", "packed"])
def test_apply_rotary_emb(device, form, interleaved, inplace):
    x, factors = qkv(device, queries=5)[0], torch.randn(9, 6, dtype=torch.complex64, device=device)
    offsets = torch.tensor([4, 4] if form == "one offset" else [4, 1], device=device)
    positions = offsets[:, None] + torch.arange(5, device=device)
    options = {"seqlen_offsets": 4 if form == "one offset" else offsets}
    if form == "packed":
        x, positions = x.flatten(0, 1), torch.tensor([4, 5, 6, 1, 2, 3, 4, 5, 6, 7], device=device)
        options |= {"cu_seqlens": torch.tensor([0, 3, 10], dtype=torch.int32, device=device), "max_seqlen": 7}

    def apply(x):
        x = x * 1
        result = rotary.apply_rotary_emb(x, factors.real, factors.imag, interleaved, inplace, **options)
        return x if inplace else result

    expected = with_gradients(lambda x: times(x, factors[positions], interleaved), x)
    torch.testing.assert_close(with_gradients(apply, x), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_forms(interleaved):
    x, factors = qkv("cpu", queries=5)[0], torch.randn(2, 5, 6, dtype=torch.complex64)
    actual = rotary.apply_rotary_emb_torch(x, factors.real, factors.imag, interleaved)
    torch.testing.assert_close(actual, times(x, factors, interleaved))
    assert_same(rotary.rotate_half(x, interleaved), times(x, torch.full((1, 8), 1j), interleaved))


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("form", ["qkv", "heads in a row", "q and kv"])
def test_the_module(device, form, scale_base):
    module = rotary.RotaryEmbedding(12, 100, scale_base=scale_base, device=device)
    fractions, positions = torch.arange(6, device=device) / 6, torch.arange(3, 8, device=device)[:, None]
    turns = torch.exp(1j * positions * 100**-fractions)
    decay = ((fractions + 0.4) / 1.4) ** ((positions - 4) / scale_base) if scale_base else 1

    def apply(q, k, v):
        if form == "qkv":
            return module(torch.stack([q, k, v], 2), seqlen_offset=3).flatten(2, 3)
        if form == "heads in a row":
            return module(torch.cat([q, k, v], 2), seqlen_offset=3, num_heads_q=4)
        q, kv = module(q * 1, torch.stack([k, v], 2), torch.tensor([3, 3], device=device), max_seqlen=8)
        return torch.cat([q, kv.flatten(2, 3)], 2)

    def expected(q, k, v):
        return torch.cat([times(q, turns * decay, False), times(k, turns / decay, False), v], 2)

    inputs = qkv(device, queries=5, kv_heads=4 if form == "qkv" else 2)
    with torch.inference_mode():  # the tables made here must serve training too
        apply(*inputs)
    torch.testing.assert_close(with_gradients(apply, *inputs), with_gradients(expected, *inputs))


def test_a_module_in_16_bits_keeps_its_angles():
    x = torch.randn(1, 2, 3, 1, 8, dtype=torch.bfloat16)
    rounded, exact = rotary.RotaryEmbedding(8, 500).bfloat16(), rotary.RotaryEmbedding(8, 500)
    assert_same(rounded(x.clone(), seqlen_offset=3000), exact(x.clone(), seqlen_offset=3000))


def test_positions_outside_the_tables(device):
    x, table = qkv(device, queries=5)[0], torch.ones(9, 8, device=device)
    apply = partial(rotary.apply_rotary_emb, x, table, table)
    with pytest.raises(ValueError, match="holds 9; it must be from 0 to 8"):
        apply(seqlen_offsets=5)
    offsets = torch.tensor([4, 5], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="holds 9; it must be from 0 to 8"):
            apply(seqlen_offsets=offsets)
    else:
        assert apply(seqlen_offsets=offsets).isnan().flatten(2).all(-1).nonzero().tolist() == [[1, 4]]
