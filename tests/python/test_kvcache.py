"""`flash_attn_with_kvcache`, beside a cache kept one token at a time."""

import math
from functools import partial

import pytest
import torch
from accuracy import assert_accurate
from support import assert_same, qkv
from torch.utils._python_dispatch import TorchDispatchMode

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

    def append(self, k, v, sequences=2):
        for sequence, length in enumerate(LENGTHS[:sequences]):
            for token in range(k.shape[1]):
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


def angles(positions, device):
    table = torch.arange(positions * 4.0, device=device).view(-1, 4)
    return {"rotary_cos": table.cos(), "rotary_sin": table.sin()}


# A form of cache, and a bad value for the second sequence. Two tokens are appended.
FAULTS = [
    *((form, "cache_seqlens", CAPACITY - 1) for form in FORMS),
    ("plain", "cache_seqlens", -1),
    ("leftpad", "cache_seqlens", 2**31 - 1),
    ("leftpad", "cache_leftpad", -1),
    ("blocks entries leftpad", "cache_leftpad", CAPACITY + 1),
    ("entries", "cache_batch_idx", -1),
    ("entries leftpad", "cache_batch_idx", 3),
    ("blocks entries", "cache_batch_idx", 3),
    ("blocks", "block_table", -1),
    ("blocks leftpad", "block_table", 2**31 - 1),
]


def with_fault(keywords, name, value):
    bad = keywords[name].clone()
    bad[1] = value
    return keywords | {name: bad}


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("prepare", [partial, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("form", "name", "value"), FAULTS[3::2])
def test_a_checked_bad_index_is_an_error_at_once(device, form, name, value, prepare, monkeypatch):
    monkeypatch.setenv("REGARD_CHECK", str(int(device != "cpu")))
    store = Store(device, form)
    q, k, v = qkv(device, torch.bfloat16, queries=2, kv_heads=2)
    k_cache, v_cache = (cache.clone() for cache in store.caches)
    step = partial(prepare(flash_attn_with_kvcache), q, k_cache, v_cache, k, v, **angles(CAPACITY, device))
    # A compiled graph has no Python left to translate the library's names.
    named = "page_table" if (name, prepare) == ("block_table", compiled) else name
    with pytest.raises(ValueError, match=rf"{named}\S* .*{value}"):
        step(**with_fault(store.keywords, name, value))
    written = (torch.stack([k_cache, v_cache]).nan_to_num() != store.caches.nan_to_num()).any(-1).any(-1)
    # A GPU may have appended the first sequence's two keys and values, which are good, by then.
    assert written.sum() in ((0,) if device == "cpu" else (0, 4))
    expected = flash_attn_with_kvcache(q, *store.caches, k, v, **angles(CAPACITY, device), **store.keywords)
    assert_same((step(**store.keywords), k_cache, v_cache), (expected, *store.caches), equal_nan=True)


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (partial, "cache_seqlens holds 21 .* rotary_cos and rotary_sin must cover"),
        (compiled, "seqlens_kv holds 21 .* cos and sin must cover"),
    ],
    ids=["eager", "compiled"],
)
def test_queries_must_lie_in_the_rotary_table(prepare, message):
    store = Store("cpu", "plain", torch.float32)
    q, k, v = qkv("cpu", queries=4, keys=1, kv_heads=2)
    step = partial(prepare(flash_attn_with_kvcache), q, *map(torch.clone, store.caches), k, v, causal=True)
    with pytest.raises(ValueError, match=message):
        step(**store.keywords, **angles(CAPACITY, "cpu"))


def assert_only_the_second_sequence_fails(step, good, bad, name):
    """In a graph, since a call that appends may otherwise learn of the fault soon enough to raise itself."""
    expected, graph = step(**good), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(**bad)
    graph.replay()
    torch.cuda.synchronize()
    assert_same(out[0], expected[0])
    assert out[1].isnan().all()
    with pytest.raises(ValueError, match=name):
        step(**good)
    assert_same(step(**good), expected)


@pytest.mark.parametrize(("form", "name", "value"), FAULTS)
def test_a_bad_index_on_a_gpu_gives_nan_and_a_later_error(gpu, form, name, value):
    store = Store(gpu, form)
    q, k, v = qkv(gpu, torch.bfloat16, queries=2, kv_heads=2)
    caches = []

    def step(**keywords):
        caches.append(store.caches.clone())
        return flash_attn_with_kvcache(q, *caches[-1], k, v, **keywords)

    assert_only_the_second_sequence_fails(step, store.keywords, with_fault(store.keywords, name, value), name)
    store.append(k, v, sequences=1)
    assert_same(caches[1], store.caches, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "value"), [("cache_seqlens", 25), ("cache_leftpad", -1), ("cache_batch_idx", 3)]
)
def test_a_bad_index_on_a_gpu_with_nothing_to_append(gpu, name, value):
    store = Store(gpu, "entries leftpad")
    step = partial(flash_attn_with_kvcache, qkv(gpu, torch.bfloat16)[0], *store.caches)
    assert_only_the_second_sequence_fails(step, store.keywords, with_fault(store.keywords, name, value), name)


def test_a_query_past_the_rotary_table_on_a_gpu(gpu):
    store = Store(gpu, "plain")
    q, k, v = qkv(gpu, torch.bfloat16, queries=3, keys=1, kv_heads=2)
    step = partial(flash_attn_with_kvcache, q, *store.caches, k, v, **angles(CAPACITY, gpu), causal=True)
    bad = with_fault(store.keywords, "cache_seqlens", 22)
    assert_only_the_second_sequence_fails(step, store.keywords, bad, "cache_seqlens")


@pytest.mark.parametrize(
    ("tokens", "keywords", "message"),
    [
        (0, {"cache_seqlens": 1000}, "cache_seqlens holds 1000; it must be from 0 to 24"),
        (1, {"cache_seqlens": 24}, "cache_seqlens holds 24; it must be from 0 to 23"),
        (0, {"cache_leftpad": -1}, "cache_leftpad holds -1"),
        (60, {}, "k has 60 tokens, but the cache holds only 24"),
    ],
)
def test_what_the_host_can_tell_is_an_error_at_once(device, tokens, keywords, message):
    store = Store(device, "plain")
    q, k, v = qkv(device, torch.bfloat16, keys=tokens, kv_heads=2)
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(q, *store.caches, *(k, v) * bool(tokens), **store.keywords | keywords)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(str(operator.overloadpacket))
        return operator(*args, **kwargs or {})


def decoding_step(device, form):
    """Of a model's size: 8 sequences of up to 4,096 tokens, with append and rotary embedding."""
    q, k, v = qkv(device, torch.bfloat16, batch=8, queries=1, heads=32, kv_heads=8, dim=128)
    caches = torch.zeros(2, 8, 4096, 8, 128, dtype=q.dtype, device=device)
    cos, sin = torch.rand(2, 4096, 64, dtype=q.dtype, device=device)
    keywords = {"cache_seqlens": torch.arange(8, dtype=torch.int32, device=device) * 500, "causal": True}
    if form == "blocks":
        caches = caches.view(2, -1, 16, 8, 128)
        keywords["block_table"] = torch.arange(8 * 256, dtype=torch.int32, device=device).view(8, 256)
    return partial(flash_attn_with_kvcache, q, *caches, k, v, cos, sin, **keywords)


@pytest.mark.parametrize("form", ["plain", "blocks"])
def test_a_decoding_step_is_two_of_regards_operators_and_none_of_pytorchs(form):
    step = decoding_step("cpu", form)
    with Operators() as operators:
        step()
    assert [name for name in operators.names if "empty" not in name] == ["regard.append", "regard.forward"]


@pytest.mark.parametrize("form", ["plain", "blocks"])
def test_a_decoding_step_launches_only_the_append_and_the_attention(gpu, form):
    step = decoding_step(gpu, form)
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    launches = [event.name for event in on_gpu if not event.is_user_annotation]
    assert len(launches) == 3, launches
    for name, kernel in zip(launches, ("append_tokens", "decode_", "finish_results"), strict=True):
        assert kernel in name


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_cache": torch.zeros(18, 4, 2, 16)}, ValueError, r"v_cache has shape \[18, 4, 2, 16\]"),
        ({"block_table": torch.full((2, 3), 0.5)}, TypeError, "block_table has type torch.float32"),
    ],
)
def test_left_padding_hides_no_bad_argument(change, error, message):
    store = Store("cpu", "blocks leftpad", torch.float32)
    call = {"q": torch.zeros(2, 1, 4, 16), "k_cache": store.caches[0], "v_cache": store.caches[1]}
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**call | store.keywords | change)


def test_autocast_converts_nothing(device):
    store = Store(device, "blocks", torch.float16)
    q, k, v = qkv(device, torch.float16, queries=2, kv_heads=2)
    step = partial(
        flash_attn_with_kvcache, q, *store.caches, k, v, **angles(CAPACITY, device), **store.keywords
    )
    expected = step()
    with torch.autocast(device, torch.bfloat16):
        assert_same(step(), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": None}, ValueError, "all of k, v and cache_seqlens"),
        ({"cache_seqlens": None}, ValueError, "all of k, v and cache_seqlens"),
        ({"v": torch.zeros(2, 1, 2, 8)}, ValueError, r"v has shape \[2, 1, 2, 8\]"),
        ({"v": torch.zeros(2, 1, 2, 16).half()}, TypeError, r"^v .*float16"),
        ({"rotary_cos": torch.ones(24, 4)}, ValueError, "rotary_sin"),
        ({"rotary_cos": torch.ones(9, 4), "rotary_sin": torch.ones(9, 4)}, ValueError, "rotary_cos"),
        ({"rotary_cos": torch.ones(24, 9), "rotary_sin": torch.ones(24, 9)}, ValueError, "rotary_cos"),
        ({"cache_batch_idx": torch.tensor([0, 3])}, ValueError, r"\b3\b"),
        ({"cache_leftpad": torch.tensor([0, -1])}, ValueError, "cache_leftpad holds -1"),
        ({"cache_leftpad": torch.tensor([0])}, ValueError, "cache_leftpad"),
        ({"cache_seqlens": 2.5}, TypeError, "cache_seqlens is 2.5"),
        ({"cache_seqlens": torch.tensor([1, 25])}, ValueError, "cache_seqlens holds 25"),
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
