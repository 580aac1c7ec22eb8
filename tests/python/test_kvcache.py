"""`flash_attn_with_kvcache`, beside a cache kept one token at a time."""

import math

import pytest
import torch
from accuracy import assert_accurate
from support import assert_same, qkv

from regard.flash_attn import flash_attn_with_kvcache

CAPACITY, LENGTHS, LEFT_PADDING = 24, [5, 21], [2, 9]
ENTRIES, BLOCKS = [2, 0], [[7, 1, 3], [8, 0, 5], [2, 6, 4]]


class Store:
    """Caches in one of FlashAttention's forms. Their unused slots hold NaN."""

    def __init__(self, device, form, dtype=torch.bfloat16):
        self.paged = "blocks" in form
        self.entries = ENTRIES if "entries" in form else [0, 1]
        self.first = LEFT_PADDING if "leftpad" in form else [0, 0]
        shape = (9, 8) if self.paged else (3, CAPACITY)
        self.caches = torch.full((2, *shape, 2, 16), math.nan, dtype=dtype, device=device)
        for sequence, length in enumerate(LENGTHS):
            for position in range(self.first[sequence], length):
                self.slot(sequence, position).normal_()
        indices = {"cache_seqlens": LENGTHS}
        indices |= {"cache_batch_idx": ENTRIES} if "entries" in form else {}
        indices |= {"cache_leftpad": LEFT_PADDING} if "leftpad" in form else {}
        indices |= {"block_table": BLOCKS if "entries" in form else BLOCKS[:2]} if self.paged else {}
        self.keywords = {
            name: torch.tensor(v, dtype=torch.int32, device=device) for name, v in indices.items()
        }

    def slot(self, sequence, position):
        """The key and the value there."""
        entry = self.entries[sequence]
        return (
            self.caches[:, BLOCKS[entry][position // 8], position % 8]
            if self.paged
            else self.caches[:, entry, position]
        )

    def append(self, k, v):
        for sequence, length in enumerate(LENGTHS):
            for token in range(min(k.shape[1], CAPACITY - length)):
                self.slot(sequence, length + token).copy_(
                    torch.stack([k[sequence, token], v[sequence, token]])
                )

    def as_call(self, appended):
        padded = self.caches.new_zeros(2, 2, CAPACITY, 2, 16)
        counts = [length + appended - first for length, first in zip(LENGTHS, self.first, strict=True)]
        for sequence, count in enumerate(counts):
            for token in range(count):
                padded[:, sequence, token] = self.slot(sequence, self.first[sequence] + token)
        return {"k": padded[0], "v": padded[1], "seqlens_kv": torch.tensor(counts)}


FORMS = ["plain", "entries", "blocks", "leftpad", "entries leftpad", "blocks entries leftpad"]


@pytest.mark.parametrize("appended", [0, 1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_it_appends_and_attends(device, form, appended):
    store = Store(device, form)
    q, k, v = qkv(device, torch.bfloat16, queries=3, keys=appended, kv_heads=2)
    caches, slopes = store.caches.clone(), torch.rand(2, 4, device=device)
    options = {"causal": True, "softcap": 9.0, "alibi_slopes": slopes}
    new = (k, v) if appended else ()
    out, lse = flash_attn_with_kvcache(
        q, *caches, *new, **store.keywords, **options, window_size=(10, -1), return_softmax_lse=True
    )
    store.append(k, v)
    assert_same(caches, store.caches, equal_nan=True)
    assert_accurate(
        {"out": out, "lse": lse}, {"q": q, "window": (10, None)} | store.as_call(appended) | options
    )


def rotated(x, positions, angles, interleaved):
    pairs = torch.arange(angles.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles[positions, None])
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (30, -1)}], ids=str)
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("tokens", "pairs"), [(3, 6), (1, 8)])
def test_rotary_embedding(device, tokens, pairs, interleaved, options):
    store = Store(device, "leftpad", torch.float32)
    q, k, v = qkv(device, queries=tokens, kv_heads=2)
    angles = torch.rand(CAPACITY, pairs, device=device) * 6
    caches, rotary = store.caches.clone(), (angles.cos(), angles.sin())
    out = flash_attn_with_kvcache(
        q, *caches, k, v, *rotary, **store.keywords, **options, rotary_interleaved=interleaved
    )
    positions = torch.tensor(LENGTHS)[:, None] + torch.arange(tokens)
    q = rotated(q, positions if options else positions[:, :1], angles, interleaved)
    k = rotated(k, positions, angles, interleaved)
    expected = flash_attn_with_kvcache(q, *store.caches, k, v, **store.keywords, **options)
    torch.testing.assert_close((out, caches), (expected, store.caches), equal_nan=True)


def test_cache_seqlens_may_be_one_number_or_absent(device):
    q, k, v = qkv(device, queries=1, keys=9)
    assert_accurate({"out": flash_attn_with_kvcache(q, k, v)}, {"q": q, "k": k, "v": v})
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=4, num_splits=1)
    assert_accurate({"out": out}, {"q": q, "k": k[:, :4], "v": v[:, :4]})
    assert not flash_attn_with_kvcache(q, k, v, cache_seqlens=0).any()


def test_as_many_queries_as_the_cache_holds_still_end_with_its_keys(device):
    q, k, v = qkv(device, queries=9, keys=9)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=4, causal=True)
    assert_accurate({"out": out}, {"q": q, "k": k[:, :4], "v": v[:, :4], "causal": True})


@pytest.mark.parametrize("form", ["plain", "blocks"])
def test_a_checked_append_past_the_capacity_is_an_error(device, form, monkeypatch):
    monkeypatch.setenv("REGARD_CHECK", str(int(device != "cpu")))
    store = Store(device, form)
    q, k, v = qkv(device, torch.bfloat16, queries=4, kv_heads=2)
    caches = store.caches.clone()
    with pytest.raises(ValueError, match="cache_seqlens holds 21; it must be from 0 to 20"):
        flash_attn_with_kvcache(q, *caches, k, v, **store.keywords)
    assert_same(caches, store.caches, equal_nan=True)


@pytest.mark.parametrize("form", FORMS)
def test_an_unchecked_append_past_the_capacity_overwrites_nothing(gpu, form):
    store = Store(gpu, form)
    q, k, v = qkv(gpu, torch.bfloat16, queries=6, kv_heads=2)
    caches = store.caches.clone()
    assert flash_attn_with_kvcache(q, *caches, k, v, **store.keywords).isfinite().all()
    store.append(k, v)
    assert_same(caches, store.caches, equal_nan=True)


def test_an_unchecked_step_on_a_full_cache_overwrites_nothing(gpu):
    q, k, v = qkv(gpu, queries=1)
    caches = torch.stack(qkv(gpu, keys=8)[1:])
    expected = caches.clone()
    expected[:, 1, 7] = torch.stack([k[1, 0], v[1, 0]])
    flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=torch.tensor([8, 7], device=gpu))
    assert_same(caches, expected)


@pytest.mark.parametrize("block", [-1, 9, 2**31 - 1])
def test_an_append_to_a_block_that_does_not_exist_writes_nothing(gpu, block):
    store = Store(gpu, "blocks")
    store.keywords["block_table"].fill_(block)
    q, k, v = qkv(gpu, torch.bfloat16, queries=2, kv_heads=2)
    caches = store.caches.clone()
    flash_attn_with_kvcache(q, *caches, k, v, **store.keywords)
    assert_same(caches, store.caches, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": None}, ValueError, "all of k, v and cache_seqlens"),
        ({"cache_seqlens": None}, ValueError, "all of k, v and cache_seqlens"),
        ({"v": torch.zeros(2, 1, 2, 8)}, ValueError, r"v has shape \[2, 1, 2, 8\]"),
        ({"v": torch.zeros(2, 1, 2, 16).half()}, TypeError, "v has type torch.float16"),
        ({"rotary_cos": torch.ones(24, 4)}, ValueError, "rotary_sin"),
        ({"rotary_cos": torch.ones(9, 4), "rotary_sin": torch.ones(9, 4)}, ValueError, "rotary_cos"),
        ({"cache_batch_idx": torch.tensor([0, 3])}, ValueError, r"\b3\b"),
        ({"cache_leftpad": torch.tensor([0, -1])}, ValueError, "cache_leftpad holds -1"),
        ({"cache_leftpad": torch.tensor([0])}, ValueError, "cache_leftpad"),
        ({"cache_seqlens": 2.5}, TypeError, "cache_seqlens is 2.5"),
        ({"cache_seqlens": torch.tensor([1, 25])}, ValueError, r"cache_seqlens\[1\] is 25"),
        ({"window_size": (None, 0)}, TypeError, "window_size is"),
        ({"softmax_scale": math.inf}, ValueError, "softmax_scale is inf"),
        ({"softcap": math.nan}, ValueError, "softcap is nan"),
        ({"num_splits": -1}, ValueError, "num_splits"),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(change, error, message):
    store = Store("cpu", "plain", torch.float32)
    q, k, v = qkv("cpu", queries=1, kv_heads=2)
    caches = store.caches.clone()
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(q, *caches, **{"k": k, "v": v} | store.keywords | change)
    assert_same(caches, store.caches, equal_nan=True)
