"""`regard.flash_attn_interface`, against the oracle under FlashAttention-3's conventions."""

import inspect
import math
from functools import partial

import pytest
import torch
from accuracy import assert_accurate, check_attention
from support import Recorder, assert_same, qkv, with_gradients
from test_kvcache import CAPACITY, FORMS, LENGTHS, Store, rotated

from regard import flash_attn_interface as fa
from regard.flash_attn_interface._conventions import _joined
from regard.torch import attention

E4M3 = torch.float8_e4m3fn
DESCALES = "q_descale=None, k_descale=None, v_descale=None"
WINDOW = "window_size=(-1, -1), attention_chunk=0"
TAIL = (
    f"softmax_scale=None, causal=False, qv=None, {DESCALES}, {WINDOW}, softcap=0.0, num_splits=1, "
    "pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_varlen_func": (
        f"q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, "
        f"seqused_k=None, {TAIL}"
    ),
    "flash_attn_qkvpacked_func": (
        f"qkv, softmax_scale=None, causal=False, {DESCALES}, {WINDOW}, softcap=0.0, deterministic=False, "
        "num_heads_q=None, sm_margin=0, return_attn_probs=False"
    ),
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, "
        f"cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, {DESCALES}, "
        f"softmax_scale=None, causal=False, {WINDOW}, "
        "softcap=0.0, rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, "
        "sm_margin=0, return_softmax_lse=False"
    ),
    "get_scheduler_metadata": (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, "
        "qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, cu_seqlens_k_new=None, "
        f"cache_leftpad=None, page_size=None, max_seqlen_k_new=0, causal=False, {WINDOW}, "
        "has_softcap=False, num_splits=0, pack_gqa=None, sm_margin=0"
    ),
}


@pytest.mark.parametrize("name", fa.__all__)
def test_signatures_are_flash_attention_3s(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


def same_chunk(queries, keys, size):
    """For lists of each sequence's counts."""
    diagonal = torch.arange(max(queries)) + (torch.tensor(keys) - torch.tensor(queries))[:, None]
    return ((diagonal // size)[:, :, None] == torch.arange(max(keys)) // size)[:, None]


def indices(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.4, "num_splits": 3}, {"causal": True, "scale": 0.4}),
    ({"window_size": (3, -1), "softcap": 5.0, "sm_margin": 8}, {"window": (3, None), "softcap": 5.0}),
    ({"attention_chunk": 8}, {}),
    ({"attention_chunk": 5, "causal": True, "window_size": (2, 9)}, {"window": (2, 0)}),
]


@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
@pytest.mark.parametrize("keys", [26, 12])
def test_dense_calls_meet_the_rule(device, keys, theirs, ours):
    """With fewer keys, some causal queries see none, and their lse is -inf."""
    q, k, v = qkv(device, torch.bfloat16, keys=keys, kv_heads=2)
    if size := theirs.get("attention_chunk"):
        ours = ours | {"mask": same_chunk([19], [keys], size)}

    def function(q, k, v, **_):
        return fa.flash_attn_func(q, k, v, **theirs, return_attn_probs=True)

    check_attention(function=function, q=q, k=k, v=v, **ours)


@pytest.mark.parametrize(("theirs", "ours"), OPTIONS[1::3])
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("packed", ["q k", "q", "k"])
def test_either_side_may_be_packed(device, packed, used, theirs, ours):
    q, k, v = (tensor.flatten(0, 1) for tensor in qkv(device, torch.bfloat16, keys=26, kv_heads=2))
    queries, keys = [7, 31] if "q" in packed else [19, 19], [12, 40] if "k" in packed else [26, 26]
    starts = [indices(device, 0, counts[0], sum(counts)) for counts in (queries, keys)]
    call = {"layout": "thd", "cu_seqlens_q": starts[0], "cu_seqlens_kv": starts[1], **ours}
    longest, lengths = (max(queries), max(keys)), ()
    if used:
        queries, keys = [5, 19], [9, 22]
        lengths = call["seqlens_q"], call["seqlens_kv"] = indices(device, *queries), indices(device, *keys)
    if size := theirs.get("attention_chunk"):
        call["mask"] = same_chunk(queries, keys, size)

    def function(q, k, v, **_):
        q = q if "q" in packed else q.unflatten(0, (2, 19))
        k, v = (x if "k" in packed else x.unflatten(0, (2, 26)) for x in (k, v))
        offsets = (tensor if side in packed else None for side, tensor in zip("qk", starts, strict=True))
        out, lse = fa.flash_attn_varlen_func(
            q, k, v, *offsets, *longest, *lengths, **theirs, return_attn_probs=True
        )
        return (out, lse) if "q" in packed else (out.flatten(0, 1), lse.transpose(0, 1).flatten(1))

    check_attention(function=function, q=q, k=k, v=v, **call)


def test_both_forms_of_packed_qkv(device):
    q, k, v = qkv(device, torch.bfloat16)
    assert_same(
        fa.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), 0.3, True),
        attention(q, k, v, scale=0.3, causal=True),
    )
    grouped = q, k[:, :, :2], v[:, :, :2]
    assert_same(fa.flash_attn_qkvpacked_func(torch.cat(grouped, 2), num_heads_q=4), attention(*grouped))
    with pytest.raises(ValueError, match="num_heads_q is 5"):
        fa.flash_attn_qkvpacked_func(torch.cat(grouped, 2), num_heads_q=5)


def test_qv_adds_its_product_with_v_and_has_a_gradient():
    q, k, _ = qkv("cpu", keys=26, kv_heads=1)
    qv, _, v = qkv("cpu", keys=26, kv_heads=1, dim=48)

    def unfused(q, k, v, qv):
        scores = torch.einsum("bihd,bjd->bhij", q, k[:, :, 0]) + torch.einsum(
            "bihd,bjd->bhij", qv, v[:, :, 0]
        )
        return torch.einsum("bhij,bjd->bihd", (scores / math.sqrt(16 + 48)).softmax(-1), v[:, :, 0])

    found = with_gradients(lambda q, k, v, qv: fa.flash_attn_func(q, k, v, qv=qv), q, k, v, qv)
    torch.testing.assert_close(found, with_gradients(unfused, q, k, v, qv))


@pytest.mark.parametrize("eight_bits", [False, True])
def test_a_latent_cache_is_read_in_place(device, eight_bits):
    q = torch.randn(2, 1, 16, 576, dtype=torch.bfloat16, device=device)
    cache = torch.randn(6, 16, 1, 576, device=device).to(E4M3 if eight_bits else q.dtype)
    new = torch.randn(2, 1, 1, 576, dtype=q.dtype, device=device)
    k_cache, v_cache, table = cache[..., 512:], cache[..., :512], indices(device, [4, 1, 3], [0, 5, 2])
    scale = torch.full((2, 1), 0.5, device=device) if eight_bits else None
    out = fa.flash_attn_with_kvcache(
        q[..., 512:], k_cache, v_cache, new[..., 512:], new[..., :512], q[..., :512],
        cache_seqlens=indices(device, 40, 3), page_table=table, k_descale=scale, v_descale=scale,
    )  # fmt: skip
    stored = cache.float() * (0.5 if eight_bits else 1)
    assert_same(
        stored[3, 8], (new[0, 0].float() * 2).to(E4M3).float() / 2 if eight_bits else new[0, 0].float()
    )
    call = {
        "q": q,
        "k": stored,
        "v": stored[..., :512],
        "page_table": table,
        "seqlens_kv": indices(device, 41, 4),
    }
    assert_accurate({"out": out}, call)
    assert _joined(v_cache, k_cache).data_ptr() == cache.data_ptr()
    assert_same(_joined(k_cache, v_cache).float(), cache.float().roll(64, 3))


def test_too_wide_a_qv_is_refused_before_the_cache_is_written():
    (q, k, _), (qv, _, v) = (qkv("cpu", queries=1, dim=dim) for dim in (128, 512))
    caches = torch.zeros_like(k), torch.zeros_like(v)
    with pytest.raises(ValueError, match="qv has head dim 512 and q 128"):
        fa.flash_attn_with_kvcache(q, *caches, k, v, qv, cache_seqlens=0)
    assert not any(cache.any() for cache in caches)


@pytest.mark.parametrize("longest", [1, 2**40])
def test_chunks_of_a_cache_are_right_whatever_max_seqlen_q(device, longest):
    q, k, v = qkv(device, queries=3, kv_heads=2)

    def step(max_seqlen_q):
        caches = k.new_zeros(2, 2, 8, 2, 16)
        return caches, fa.flash_attn_with_kvcache(
            q.flatten(0, 1), *caches, k, v, cache_seqlens=indices(device, 1, 4), attention_chunk=2,
            cu_seqlens_q=indices(device, 0, 3, 6), max_seqlen_q=max_seqlen_q,
        )  # fmt: skip

    torch.testing.assert_close(step(longest), step(3))


def test_chunks_of_packed_keys_need_max_seqlen_to_cover_them():
    q, k, v = (tensor.flatten(0, 1) for tensor in qkv("cpu", queries=3))
    starts = indices("cpu", 0, 3, 6)
    call = partial(fa.flash_attn_varlen_func, q, k, v, starts, starts, attention_chunk=2)
    assert_same(call(2**40, 2**40), call(3, 3))
    for longest in ((2, 3), (3, 2)):
        with pytest.raises(ValueError, match="max_seqlen_q and max_seqlen_k must cover"):
            call(*longest)


def test_dense_values_beside_packed_queries_must_have_the_keys_shape():
    q, k, v = qkv("cpu", queries=3)
    with pytest.raises(ValueError, match=r"v has shape \[3, 2, 4, 16\]"):
        fa.flash_attn_varlen_func(
            q.flatten(0, 1), k, v.transpose(0, 1), indices("cpu", 0, 3, 6), None, 3, None
        )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"attention_chunk": 2.0}, TypeError, "attention_chunk is 2.0"),
        ({"qv": torch.zeros(6, 4, 16, device="meta")}, ValueError, "qv is on meta"),
        ({"rotary_seqlens": 2}, TypeError, "rotary_seqlens has type int"),
        ({"rotary_seqlens": torch.tensor([2])}, ValueError, r"rotary_seqlens is \[1\]"),
        ({"cu_seqlens_q": [0, 3, 6]}, TypeError, "cu_seqlens_q has type list"),
        ({"cu_seqlens_q": torch.tensor([0, 3, 9])}, ValueError, "cu_seqlens_q holds 9"),
    ],
)
def test_a_bad_step_is_named_and_leaves_the_cache_alone(change, error, message):
    q, k, v = qkv("cpu", queries=3)
    caches, (cos, sin) = torch.zeros(2, 2, 8, 4, 16), torch.rand(2, 8, 8)
    keywords = {"cache_seqlens": 1, "cu_seqlens_q": torch.tensor([0, 3, 6])} | change
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(q.flatten(0, 1), *caches, k, v, rotary_cos=cos, rotary_sin=sin, **keywords)
    assert not caches.any()


def test_new_tokens_in_e4m3_are_rotated_beside_a_float16_q(device):
    q, *new = qkv(device, torch.float16, queries=1)
    new, angles = [tokens.to(E4M3) for tokens in new], torch.rand(1, 8, device=device)

    def step(k, v):
        caches = [torch.zeros_like(tokens) for tokens in new]
        return fa.flash_attn_with_kvcache(q, *caches, k, v, None, angles.cos(), angles.sin(), 0)

    assert_same(step(*new), step(*(tokens.half() for tokens in new)))


def test_descales_multiply_8_bit_keys_and_values(device):
    q, k, v = qkv(device, torch.bfloat16, keys=26, kv_heads=2)
    k, v, (of_k, of_v) = k.to(E4M3), v.to(E4M3), torch.rand(2, 2, 2, device=device) + 0.5
    out = fa.flash_attn_func(q, k, v, k_descale=of_k, v_descale=of_v)
    k, v = (x.float() * descale[:, None, :, None] for x, descale in ((k, of_k), (v, of_v)))
    assert_accurate({"out": out}, {"q": q, "k": k, "v": v})


def in_its_names(keywords):
    return {"page_table" if name == "block_table" else name: value for name, value in keywords.items()}


@pytest.mark.parametrize("packed", ["", "q", "k", "q k"])
@pytest.mark.parametrize("form", FORMS)
def test_it_appends_and_attends(device, form, packed):
    store = Store(device, form)
    q, k, v = qkv(device, torch.bfloat16, queries=3, keys=2, kv_heads=2)
    caches, keywords = store.caches.clone(), in_its_names(store.keywords)
    keywords["scheduler_metadata"] = fa.get_scheduler_metadata(
        2, 3, CAPACITY, 4, 2, 16, keywords["cache_seqlens"]
    )
    keywords |= {"cu_seqlens_q": indices(device, 0, 3, 6), "max_seqlen_q": 3} if "q" in packed else {}
    keywords |= {"cu_seqlens_k_new": indices(device, 0, 2, 4)} if "k" in packed else {}
    given = (x.flatten(0, 1) if side in packed else x for x, side in zip((q, k, v), "qkk", strict=True))
    out, lse, _, _ = fa.flash_attn_with_kvcache(
        next(given), *caches, *given, **keywords, causal=True, attention_chunk=6, return_softmax_lse=True
    )
    if "q" in packed:
        out, lse = out.unflatten(0, (2, 3)), lse.unflatten(1, (2, 3)).transpose(0, 1)
    store.append(k, v)
    assert_same(caches, store.caches, equal_nan=True)
    call = store.as_call(2)
    mask = same_chunk([3, 3], [*call["seqlens_kv"].tolist()], 6)
    mask = torch.nn.functional.pad(mask, (0, CAPACITY - mask.shape[3]))
    assert_accurate({"out": out, "lse": lse}, {"q": q, "causal": True, "mask": mask, **call})


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("packed", ["", "q", "k", "q k", "alike"])
def test_rotary_embedding(device, packed, moved, causal):
    store = Store(device, "blocks", torch.float32)
    q, k, v = qkv(device, queries=2, kv_heads=2)
    angles, first = torch.rand(40, 6, device=device) * 6, [30, 0] if moved else LENGTHS
    caches, keywords = store.caches.clone(), in_its_names(store.keywords) | {"causal": causal}
    sides, offsets = packed.replace("alike", "q k"), indices(device, 0, 2, 4)
    packing = {"cu_seqlens_q": offsets if "q" in sides else None}
    packing["cu_seqlens_k_new"] = (
        (offsets if packed == "alike" else offsets.clone()) if "k" in sides else None
    )
    given = (x.flatten(0, 1) if side in sides else x for x, side in zip((q, k, v), "qkk", strict=True))
    out = fa.flash_attn_with_kvcache(
        next(given), *caches, *given, None, angles.cos(), angles.sin(), **keywords, **packing,
        rotary_seqlens=indices(device, *first) if moved else None,
    )  # fmt: skip
    positions = torch.tensor(first)[:, None] + torch.arange(2)
    q, k = (
        rotated(q, positions if causal else positions[:, :1], angles, True),
        rotated(k, positions, angles, True),
    )
    expected = fa.flash_attn_with_kvcache(q, *store.caches, k, v, **keywords)
    torch.testing.assert_close((out.view_as(q), caches), (expected, store.caches), equal_nan=True)


def test_combine_joins_parts_and_leaves_out_those_that_saw_nothing(device):
    q, k, v = qkv(device, keys=30)
    parts = [attention(q, k[:, n : n + 10], v[:, n : n + 10], return_lse=True) for n in (0, 10, 20)]
    parts.append((torch.full_like(q, math.nan), torch.full_like(parts[0][1], -math.inf)))
    outs, lses = (torch.stack(part) for part in zip(*parts, strict=True))
    expected, buffer = attention(q, k, v, return_lse=True), torch.empty_like(q, dtype=torch.float16)
    out, lse = fa.flash_attn_combine(outs, lses.transpose(2, 3))
    torch.testing.assert_close((out, lse.transpose(1, 2)), expected)
    assert fa.flash_attn_combine(outs, lses.transpose(2, 3), buffer, torch.float16)[0] is buffer
    assert_same(buffer, out.half())


def test_deterministic_reaches_the_library():
    with Recorder() as recorder:
        fa.flash_attn_func(*qkv("cpu"), deterministic=True)
        fa.flash_attn_func(*qkv("cpu"))
    assert [arguments.get("deterministic", False) for arguments, _ in recorder.calls] == [True, False]


ONES = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(2, 19, 4, 16).to(E4M3)}, TypeError, "must be float8_e4m3fn"),
        ({"q_descale": ONES}, ValueError, "q_descale is given"),
        ({"k_descale": ONES}, ValueError, "k_descale is given"),
        ({"qv": torch.zeros(2, 19, 4, 8)}, ValueError, r"qv has shape \[2, 19, 4, 8\]"),
        ({"qv": torch.zeros(2, 19, 4, 16).half()}, TypeError, "qv has type torch.float16"),
        ({"qv": torch.zeros(2, 19, 4, 16), "v_descale": ONES}, ValueError, "must be one tensor"),
        ({"attention_chunk": -1}, ValueError, "attention_chunk is -1"),
        ({"softmax_scale": math.inf}, ValueError, "softmax_scale is inf"),
    ],
)
def test_a_refusal_names_the_argument(change, error, message):
    q, k, v = qkv("cpu")
    with pytest.raises(error, match=message):
        fa.flash_attn_func(**{"q": q, "k": k, "v": v} | change)
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(**{"q": q, "k_cache": k, "v_cache": v} | change)
