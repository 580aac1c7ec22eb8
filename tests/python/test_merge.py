import pytest
import torch
from accuracy import check_attention
from support import qkv, with_gradients

from regard.flash_attn import flash_attn_func
from regard.torch import attention, merge


def in_three_parts(q, k, v, *, mask, sinks=None, return_lse, **options):
    thirds = torch.arange(mask.shape[-1], device=mask.device) % 3
    parts = [
        attention(q, k, v, mask=mask & (thirds == n), sinks=None if n else sinks, return_lse=True, **options)
        for n in range(3)
    ]
    return merge(*zip(*parts, strict=True), layout=options["layout"])


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd", "thd"])
def test_merged_parts_equal_the_whole(device, layout, with_sinks):
    call = {"layout": layout, "mask": torch.rand(19, 19, device=device) < 0.3}
    call["mask"][4] = False  # a row that is empty in every part; others are empty in some
    for name, tensor in zip("qkv", qkv(device), strict=True):
        call[name] = tensor.flatten(0, 1) if layout == "thd" else torch.einsum(f"bshd->{layout}", tensor)
    if layout == "thd":
        call["cu_seqlens_q"] = call["cu_seqlens_kv"] = torch.tensor([0, 19, 35], device=device)
    if with_sinks:
        call["sinks"] = torch.randn(4, device=device)
    check_attention(**call, function=in_three_parts)


def test_one_part_comes_back_in_its_own_type(device):
    out, lse = attention(*qkv(device, torch.bfloat16), return_lse=True)
    torch.testing.assert_close(merge([out], [lse]), (out, lse), rtol=0, atol=0)


def test_flash_attentions_empty_parts_count_for_nothing(device):
    def with_an_empty_part(q, k, v):
        parts = [flash_attn_func(q, k[:, :n], v[:, :n], return_attn_probs=True)[:2] for n in (0, 19)]
        return merge(*zip(*parts, strict=True))[0]

    inputs = qkv(device)
    torch.testing.assert_close(
        with_gradients(with_an_empty_part, *inputs), with_gradients(attention, *inputs)
    )


def test_merge_refuses_parts_that_do_not_fit():
    out, lse = attention(*qkv("cpu"), return_lse=True)
    with pytest.raises(ValueError, match="2 outs and 1 lses"):
        merge([out, out], [lse])
    with pytest.raises(ValueError, match=r"lses\[0\] has shape \[2, 4, 19\]"):
        merge([out], [lse], layout="bhsd")
    with pytest.raises(TypeError, match=r"outs\[1\] has type ndarray"):
        merge([out, out.numpy()], [lse, lse])
