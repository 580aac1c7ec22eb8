"""regard.transformer_engine.jax against unfused attention, written from TransformerEngine's conventions."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax_support import assert_alike, normal, qkv, with_gradients

import regard.jax
from regard.transformer_engine.jax.attention import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    QKVLayout,
    ReorderStrategy,
    SequenceDescriptor,
    canonicalize_attn_mask_type,
    fused_attn,
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from regard.transformer_engine.jax.flax.transformer import DotProductAttention

KEY = jax.random.key(0)
PLAIN = {
    "bias": None,
    "sequence_descriptor": None,
    "seed": None,
    "attn_bias_type": AttnBiasType.NO_BIAS,
    "attn_mask_type": AttnMaskType.NO_MASK,
    "qkv_layout": QKVLayout.BSHD_BSHD_BSHD,
    "softmax_type": AttnSoftmaxType.VANILLA_SOFTMAX,
    "scaling_factor": 0.3,
    "dropout_probability": 0.0,
    "is_training": True,
}

# For queries and for keys, the (start, length) of each segment in each row of 12 tokens.
WHOLE = [[[(0, 12)]] * 2] * 2
PADDED = [[[(0, 7)], [(0, 9)]], [[(0, 11)], [(0, 4)]]]
PACKED = [[[(0, 3), (4, 5)], [(1, 2), (3, 4), (9, 3)]], [[(0, 6), (6, 5)], [(0, 4), (5, 2), (7, 5)]]]


def visible(segments, mask_type, window=None):
    left, right = (np.inf if side == -1 else side for side in window or (-1, -1))
    seen = np.zeros((2, 1, 12, 12), bool)
    for row, pairs in enumerate(map(zip, *segments)):
        for (first_q, queries), (first_k, keys) in pairs:
            for i, j in np.ndindex(queries, keys):
                ahead = j - i - (keys - queries if "bottom_right" in mask_type else 0)
                seen[row, 0, first_q + i, first_k + j] = (
                    -left <= ahead <= (0 if "causal" in mask_type else right)
                )
    return seen


def unfused(q, k, v, seen, scale, before=0.0, after=0.0, sink=-np.inf):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = (jnp.einsum("bihd,bjhd->bhij", q, k, precision="highest") + before) * scale + after
    terms = jnp.exp(scores) * seen
    total = terms.sum(-1, keepdims=True) + jnp.exp(sink) + ~seen.any(-1, keepdims=True)
    return jnp.einsum("bhij,bjhd->bihd", terms / total, v, precision="highest")


def describe(segments, form, mask_type="padding"):
    if form == "mask":
        return ~visible(segments, mask_type)
    ids, positions = np.zeros((2, 2, 2, 12), np.int32)
    lengths, offsets = np.full((2, 2, 3), -1), np.full((2, 2, 4), -1)
    for side, row in np.ndindex(2, 2):
        for n, (start, length) in enumerate(segments[side][row]):
            ids[side, row, start : start + length] = n + 1
            positions[side, row, start : start + length] = range(length)
            lengths[side, row, n], offsets[side, row, n] = length, start
    return {
        "ids": SequenceDescriptor.from_segment_ids_and_pos(tuple(ids), tuple(positions)),
        "offsets": SequenceDescriptor.from_seqlens_and_offsets(tuple(lengths), tuple(offsets)),
        "lengths": SequenceDescriptor.from_seqlens(tuple(lengths[..., 0])),
        "none": None,
    }[form]


def pack(layout, q, k, v):
    if layout.is_qkvpacked():
        return (jnp.stack([q, k, v], 2),)
    return (q, jnp.stack([k, v], 2)) if layout.is_kvpacked() else (q, k, v)


PADDING = ["padding", "padding_causal", "padding_causal_bottom_right"]
SEQUENCES = [
    *((mask_type, "none", False) for mask_type in ("no_mask", "causal", "causal_bottom_right")),
    *itertools.product(PADDING, ["lengths", "ids", "mask"], [False]),
    *itertools.product(PADDING, ["offsets", "ids"], [True]),
]


@pytest.mark.parametrize(("mask_type", "form", "thd"), SEQUENCES)
def test_each_way_to_give_sequences_with_other_options_at_random(platform, mask_type, form, thd):
    draw = np.random.default_rng(SEQUENCES.index((mask_type, form, thd)))
    layout = draw.choice([layout for layout in QKVLayout if layout.is_thd() == thd])
    bias_type, softmax_type = draw.choice(list(AttnBiasType)), draw.choice(list(AttnSoftmaxType))
    window = [None, (2, 1), (-1, 3), [3, -1]][draw.integers(4)]
    segments = PACKED if thd else WHOLE if form == "none" else PADDED
    arrays = qkv(queries=12, keys=12, kv_heads=4 if layout.is_qkvpacked() else 2)
    if bias_type is not AttnBiasType.NO_BIAS:
        arrays["bias"] = normal(draw.choice([1, 2]), draw.choice([1, 4]), 12, 12)
    if softmax_type is AttnSoftmaxType.LEARNABLE_SOFTMAX:
        arrays["softmax_offset"] = normal(1, 4, 1, 1)
    options = {
        "sequence_descriptor": describe(segments, form, "padding"),
        "attn_mask_type": canonicalize_attn_mask_type(mask_type),
        "attn_bias_type": bias_type,
        "softmax_type": softmax_type,
        "qkv_layout": layout,
        "window_size": window,
    }

    def fused(q, k, v, **others):
        return fused_attn(pack(layout, q, k, v), **PLAIN | options | others)

    def expected(q, k, v, bias=0.0, softmax_offset=0.0):
        terms = {"before" if bias_type is AttnBiasType.PRE_SCALE_BIAS else "after": bias}
        if softmax_type is not AttnSoftmaxType.VANILLA_SOFTMAX:
            terms["sink"] = softmax_offset
        return unfused(q, k, v, visible(segments, mask_type, window), 0.3, **terms)

    assert_alike(*(jax.jit(with_gradients(function))(arrays) for function in (fused, expected)))


@pytest.mark.parametrize("mask_type", PADDING)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_mask_of_keys_alone_broadcasts(platform, mask_type, rows):
    lengths = [11, 11 if rows == 1 else 7]
    hidden = (np.arange(12) >= np.array(lengths[:rows])[:, None])[:, None, None]
    q, k, v = qkv(queries=12, keys=12).values()
    options = {"sequence_descriptor": hidden, "attn_mask_type": canonicalize_attn_mask_type(mask_type)}
    seen = visible([WHOLE[0], [[(0, length)] for length in lengths]], mask_type)
    assert_alike(fused_attn((q, k, v), **PLAIN | options), unfused(q, k, v, seen, 0.3))


@pytest.mark.parametrize(
    "seed", [KEY, jax.random.PRNGKey(0), jnp.stack([KEY, KEY])], ids=["key", "words", "keys"]
)
def test_dropout_in_training_alone(platform, seed):
    dropping = partial(
        fused_attn, tuple(qkv().values()), **PLAIN | {"dropout_probability": 0.4, "seed": seed}
    )
    assert_alike(dropping(), regard.jax.attention(**qkv(), scale=0.3, dropout_p=0.4, rng_state=KEY))
    assert_alike(dropping(is_training=False), regard.jax.attention(**qkv(), scale=0.3))


@pytest.mark.parametrize(
    ("strategy", "stripe_size", "order"),
    [
        (ReorderStrategy.DualChunkSwap, None, [0, 1, 6, 7, 2, 3, 4, 5]),
        (ReorderStrategy.Striped, None, [0, 2, 4, 6, 1, 3, 5, 7]),
        (ReorderStrategy.Striped, 2, [0, 1, 4, 5, 2, 3, 6, 7]),
    ],
)
def test_orders_that_balance_two_shards(strategy, stripe_size, order):
    reordered = reorder_causal_load_balancing(jnp.arange(8), strategy, 2, 0, stripe_size)
    assert reordered.tolist() == order
    assert inverse_reorder_causal_load_balancing(reordered, strategy, 2, 0, stripe_size).tolist() == [
        *range(8)
    ]


@pytest.mark.parametrize("how", ["packed", "mask", "packed on a context axis", "causal on a context axis"])
def test_the_module_as_maxtext_calls_it(how):
    packed, shards = "packed" in how, 2 if "context" in how else 1
    segments = [PACKED[0]] * 2 if packed else WHOLE if shards > 1 else [PADDED[0]] * 2
    mask_type = "causal" if segments is WHOLE else "padding_causal"
    layer = DotProductAttention(
        head_dim=16,
        num_attention_heads=4,
        num_gqa_groups=2,
        attn_mask_type=mask_type,
        attn_bias_type="no_bias",
        dtype=jnp.float32,
        qkv_layout="THD_THD_THD" if packed else "BSHD_BSHD_BSHD",
        scale_factor=0.25,
        transpose_batch_sequence=False,
        window_size=[3, 0],
        max_segments_per_seq=4 if packed else 1,
        context_parallel_causal_load_balanced=True,
        context_parallel_axis="context",
        context_parallel_strategy="all_gather",
    )
    strategy = ReorderStrategy.Striped if packed else ReorderStrategy.DualChunkSwap
    balance = {"strategy": strategy, "cp_size": shards, "seq_dim": 1}
    reorder = partial(jax.tree.map, partial(reorder_causal_load_balancing, **balance))
    sequences = reorder(describe(segments, "ids")) if packed else None
    if how == "mask":
        sequences = describe(segments, "mask", mask_type)[:, None].astype(np.uint8)

    def fused(q, k, v):
        bridged = nnx.bridge.ToNNX(layer, rngs=nnx.Rngs(0))
        bridged.lazy_init(*(jnp.zeros((1, *x.shape[1:])) for x in (q, k, v)), sequence_descriptor=sequences)
        out = bridged(*reorder((q, k, v)), sequence_descriptor=sequences)
        return inverse_reorder_causal_load_balancing(out, **balance)

    arrays = qkv(queries=12, keys=12)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[: 2 * shards], (2, shards)), ("data", "context"))
    with jax.set_mesh(mesh):
        actual = jax.jit(with_gradients(fused))(jax.device_put(arrays, jax.P("data", "context")))
    expected = partial(unfused, seen=visible(segments, mask_type, (3, 0)), scale=0.25)
    assert_alike(actual, jax.jit(with_gradients(expected))(arrays))


def test_the_module_learns_its_offset_and_takes_sequences_first(platform):
    q, k, v = qkv(queries=12, keys=12).values()
    bias, offset = normal(1, 4, 12, 12), normal(1, 4, 1, 1)
    layer = DotProductAttention(
        16, 4, 2, 0.5, qkv_layout="bshd_bs2hd", softmax_type="learnable", transpose_batch_sequence=True
    )
    inputs = q.swapaxes(0, 1), np.stack([k, v], 2).swapaxes(0, 1), None, None, bias
    variables = {"params": {"_FusedDotProductAttention_0": {"softmax_offset": offset}}}
    assert_alike(linen.unbox(layer.init(KEY, *inputs)), jax.tree.map(np.zeros_like, variables))
    out = layer.apply(variables, *inputs, deterministic=True)
    assert_alike(
        out.swapaxes(0, 1), unfused(q, k, v, visible(WHOLE, "causal"), 0.25, after=bias, sink=offset)
    )
    assert not np.allclose(layer.apply(variables, *inputs, rngs={"dropout": KEY}), out)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"score_mod": print}, "score_mod"),
        ({"bias": normal(1, 4, 19, 23)}, "attn_bias_type is NO_BIAS"),
        ({"softmax_offset": normal(1, 4, 1, 1)}, "softmax_type is VANILLA_SOFTMAX"),
        ({"dropout_probability": 0.1}, "seed is None"),
        ({"window_size": (-2, 0)}, "window_size"),
        ({"qkv_layout": QKVLayout.BS3HD}, "qkv has 3 arrays"),
        ({"qkv_layout": QKVLayout.THD_THD_THD}, "needs a padding type"),
        ({"attn_mask_type": AttnMaskType.PADDING_MASK}, "sequence_descriptor is None"),
        (
            {"attn_mask_type": AttnMaskType.PADDING_MASK, "sequence_descriptor": describe(PACKED, "offsets")},
            "seqlens alone",
        ),
        ({"context_parallel_axis": "context", "context_parallel_causal_load_balanced": True}, "jax.set_mesh"),
    ],
)
def test_what_it_cannot_honour_is_named(change, words):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match=words):
        fused_attn(tuple(qkv().values()), **PLAIN | change)
