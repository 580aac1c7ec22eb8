"""`create_block_mask`, and what `flex_attention` makes of a `BlockMask`."""

import gc
import weakref
from random import Random

import pytest
import torch
from flex_oracle import arguments_of, assert_close, check, inputs, unfused
from flex_random import random_lists, random_mask
from torch.nn.attention import flex_attention as stock
from torch.utils._python_dispatch import TorchDispatchMode

from regard.flex_attention import (
    BlockMask,
    _grids,
    and_masks,
    create_block_mask,
    flex_attention,
    noop_mask,
    or_masks,
)

LISTS = [
    f"{kind}{side}_{part}"
    for kind in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


def causal(b, h, i, j):
    return i >= j


def assert_same_lists(*arguments, **keywords):
    ours, theirs = (create(*arguments, **keywords) for create in (create_block_mask, stock.create_block_mask))
    assert (ours.shape, ours.BLOCK_SIZE, ours.mask_mod) == (theirs.shape, theirs.BLOCK_SIZE, theirs.mask_mod)
    for name in (*LISTS, "dq_write_order", "dq_write_order_full"):
        torch.testing.assert_close(getattr(ours, name, None), getattr(theirs, name, None), msg=name)


@pytest.mark.parametrize("seed", range(60))
def test_random_masks_get_pytorchs_lists(device, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    sizes = random.choice((None, 2)), random.choice((None, 2)), random.randint(1, 400), random.randint(1, 400)
    block_size = random.choice((128, 16, 16, 8, (32, 5), (256, 64)))
    assert_same_lists(random_mask(random, device), *sizes, device, block_size)


def test_awkward_masks_get_pytorchs_lists(device):
    small = torch.arange(256, device=device).to(torch.uint8)
    reals = torch.tensor([1, torch.inf, 2, torch.nan], device=device).repeat_interleave(64)
    chosen = torch.randint(16, (2, 16, 3), device=device)
    for mask_mod in (
        noop_mask,
        and_masks(causal, or_masks(lambda b, h, i, j: j < 20, lambda b, h, i, j: i - j < 40)),
        lambda b, h, i, j: small[i] - small[j] < 100,  # it wraps
        lambda b, h, i, j: (i - j).to(torch.int8) > 0,
        lambda b, h, i, j: (i * 2**55 + j * 2**56) > 0,
        lambda b, h, i, j: (i * 2654435761 + j) % 2**32 > 2**24,
        lambda b, h, i, j: reals[i] - reals[j] <= 0,
        lambda b, h, i, j: reals[i] != reals[j],
        lambda b, h, i, j: (i - j).sqrt() < 9,
        lambda b, h, i, j: i // (j - 300) < -1,
        lambda b, h, i, j: reals[:1][(i - j) // 256] * i > j,
        lambda b, h, i, j: (i // 40 - j // 40).to(bool) & torch.ones_like(i, dtype=bool),
        lambda b, h, i, j: (chosen[h, i // 16] == (j // 16).unsqueeze(-1)).any(dim=-1),
        lambda b, h, i, j: (j >= small[100:103]).sum() == (i >= small[100:103]).sum(),
    ):
        assert_same_lists(mask_mod, None, 2, 256, 256, device, 16)


@pytest.mark.skipif(not hasattr(BlockMask, "_dq_kv_order"), reason="this PyTorch lacks the options")
def test_the_other_options_are_pytorchs():
    assert_same_lists(causal, 2, 1, 300, 300, "cpu", separate_full_blocks=False)
    assert_same_lists(causal, 2, 1, 300, 300, "cpu", compute_dq_write_order=True, dq_kv_order=False)


class Elements(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_a_long_mask_is_evaluated_only_where_it_changes(device, monkeypatch):
    tokens, evaluated, pieces = 32768, [], _grids.pieces
    document = (torch.arange(tokens, device=device) // 3000).int()
    monkeypatch.setattr(
        "regard.flex_attention._creation.pieces",
        lambda blocks, sides: evaluated.append(len(blocks)) or pieces(blocks, sides),
    )
    with Elements() as elements:
        mask = create_block_mask(
            lambda b, h, i, j: (document[i] == document[j]) & (i >= j), 1, 1, tokens, tokens, device
        )
    assert evaluated == [mask.kv_num_blocks.sum()]
    assert elements.largest <= 2**24


def test_pieces_change_nothing(device, monkeypatch):
    monkeypatch.setattr(_grids, "_PAIRS_IN_A_PIECE", {device: 2 * 128 * 128})
    monkeypatch.setattr(_grids, "_BLOCKS_IN_A_PIECE", 1)
    ids = torch.arange(400, device=device) // 70
    for mask_mod in (lambda b, h, i, j: ids[i] >= ids[j] + h, lambda b, h, i, j: (i + 2 * j + h) % 3 == 0):
        assert_same_lists(mask_mod, None, 2, 400, 400, device)
        check(inputs(device, batch=1, queries=400), None, create_block_mask(mask_mod, 1, 2, 400, 400, device))


@pytest.mark.parametrize("seed", range(16))
def test_random_lists_agree_with_the_oracle(backend, seed, monkeypatch):
    (name, device), random = backend, Random(seed)
    monkeypatch.setenv("REGARD_BACKEND", name)
    torch.manual_seed(seed)
    shape = 2, 2, random.choice((1, 70, 256, 300)), random.choice((50, 256, 390))
    dtype = torch.bfloat16 if name == "hopper" else torch.float32
    qkv = inputs(device, dtype, kv_heads=random.choice((1, 2)), queries=shape[2], keys=shape[3])
    check(qkv, None, random_lists(random, device, shape, random_mask(random, device)))


@pytest.mark.parametrize(
    ("mask_mod", "keys", "expected"),
    [
        (noop_mask, 200, {}),
        (causal, 200, {"causal": True}),
        (causal, 300, {"causal": True}),
        (torch.no_grad()(causal), 200, {"causal": True}),
        (lambda b, h, i, j: i + 100 >= j, 300, {"causal": True}),
        (and_masks(causal, lambda b, h, i, j: i - j < 50), 200, {"causal": True, "window_left": 49}),
        (lambda b, h, i, j: (i - j).abs() <= 7, 200, {"window_left": 7, "window_right": 7}),
        (lambda b, h, i, j: j >= i, 200, {"window_left": 0}),
        (lambda b, h, i, j: i > j, 200, None),
        (lambda b, h, i, j: (i - j) % 2 == 0, 200, None),
        (lambda b, h, i, j: i + h >= j, 200, None),
        (lambda b, h, i, j: (j + 0.5).long() >= i, 200, None),
    ],
)
def test_a_band_needs_no_lists(device, monkeypatch, mask_mod, keys, expected):
    qkv, mask = (
        inputs(device, queries=200, keys=keys),
        create_block_mask(mask_mod, None, None, 200, keys, device),
    )
    arguments = arguments_of(monkeypatch, *qkv, None, mask)
    assert "block_indices" in arguments if expected is None else arguments == expected
    check(qkv, None, mask)


def test_lists_that_differ_from_a_band_count(device):
    qkv = inputs(device, batch=1, heads=1, queries=256)
    for name, value in (("full_kv_num_blocks", [0, 0]), ("full_kv_num_blocks", [1, 1])):
        mask = create_block_mask(causal, None, None, 256, 256, device)
        setattr(mask, name, torch.tensor([[value]], dtype=torch.int32, device=device))
        check(qkv, None, mask)


def test_equal_blocks_are_shared_and_kept(device, monkeypatch):
    mask = create_block_mask(lambda b, h, i, j: (i > j) | (j < 4), 2, 2, 640, 640, device)
    first, second = (arguments_of(monkeypatch, *inputs(device, queries=640), None, mask) for _ in range(2))
    assert len(first["block_masks"]) == 2
    assert all(first[name] is second[name] for name in first)
    kept = weakref.ref(first["block_indices"])
    del mask, first, second
    gc.collect()
    assert kept() is None


def test_present_values_count(device):
    ids, state = torch.arange(200, device=device) // 30, {"reach": 5}
    mask = create_block_mask(
        lambda b, h, i, j: (ids[i] == ids[j]) | (i - j == state["reach"]), 1, 1, 200, 200, device
    )
    qkv = inputs(device, queries=200)
    check(qkv, None, mask)
    ids.data //= 2  # which `_version` misses
    check(qkv, None, mask)
    state["reach"] = 90
    check(qkv, None, mask)
    mask.mask_mod = causal
    check(qkv, None, mask)


@pytest.mark.parametrize("inference", [False, True])
def test_lists_may_change_in_place(device, inference):
    qkv = inputs(device, queries=256)
    with torch.inference_mode(inference):
        mask = stock.create_block_mask(causal, None, None, 256, 256, device)
        flex_attention(*qkv, None, mask)
        mask.full_kv_num_blocks.zero_()
        assert_close(flex_attention(*qkv, None, mask), unfused(*qkv, None, mask)[0])
    check(qkv, None, mask)  # what was kept serves for training too


def test_a_slice_decodes(device):
    q, k, v = inputs(device, queries=300)
    whole, offset = create_block_mask(causal, None, None, 300, 300, device), torch.tensor(0, device=device)
    expected = unfused(q, k, v, None, whole)[0]
    for token in (5, 128, 299):
        mask = whole[:, :, token // 128]
        mask.seq_lengths = (1, 300)
        with pytest.raises(RuntimeError, match="sliced BlockMask"):
            flex_attention(q[:, :, token, None], k, v, None, mask)
        mask.mask_mod = lambda b, h, i, j: i + offset >= j
        offset.fill_(token)
        assert_close(flex_attention(q[:, :, token, None], k, v, None, mask), expected[:, :, token, None])


def test_bad_masks_are_named(device):
    qkv, mask = inputs(device), create_block_mask(causal, None, None, 150, 150, device)
    with pytest.raises(
        RuntimeError, match="created for 150 queries and 150 keys, and the call has 149 and 149"
    ):
        flex_attention(*inputs(device, queries=149), None, mask)
    mask.kv_indices[0, 0, 0, 0] = 2
    with pytest.raises(ValueError, match="kv_indices lists block 2; there are 2"):
        flex_attention(*qkv, None, mask)
    mask.kv_num_blocks = mask.kv_num_blocks[..., :1]
    with pytest.raises(ValueError, match=r"kv_num_blocks has shape \[1, 1, 1\]"):
        flex_attention(*qkv, None, mask)
    with pytest.raises(TypeError, match=r"mask_mod returns torch\.int"):
        create_block_mask(lambda b, h, i, j: i - j, 1, 1, 8, 8, device)
    with pytest.raises(ValueError, match="BLOCK_SIZE is 0"):
        create_block_mask(causal, 1, 1, 8, 8, device, 0)
    with pytest.raises(ValueError, match="Q_LEN is -1"):
        create_block_mask(causal, 1, 1, -1, 8, device)
