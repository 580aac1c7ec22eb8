"""regard.distributed on 1 to 4 ranks. The ranks' side of each test is in split_cases.py."""

import itertools

import pytest
import split_cases
import te_cases
import torch
import torch.distributed as dist

from regard._arguments import DEFAULTS
from regard.distributed._blocks import Blocks
from regard.distributed._split import Split
from regard.torch import dropout_mask
from regard.torch._dropout import draw_rng_state

STRATEGIES = ("ring", "ulysses")
EVERYTHING = ("documents", "terms", "dropout")
# The call's options, and what else differs from the plainest case.
CASES = {
    "plain": ({}, {}),
    "causal": ({"causal": True}, {"dtype": torch.bfloat16, "length": 53}),
    "window": ({"window": (9, 4), "layout": "bhsd"}, {"dtype": torch.float16, "length": 61, "kv_heads": 1}),
    "documents": ({"layout": "sbhd"}, {"extras": ["documents"], "kv_heads": 12}),
    "score terms": ({}, {"extras": ["terms"], "length": 37, "kv_heads": 6}),
    "everything": ({"causal": True, "window": (20, None)}, {"extras": EVERYTHING, "length": 67}),
    "everything, both ways": ({}, {"extras": EVERYTHING, "dtype": torch.bfloat16, "length": 50}),
    "ranks of padding alone": ({"causal": True}, {"extras": ["terms", "dropout"], "length": 1}),
    "only q learns": ({"causal": True, "learned": ["q"]}, {}),
    "only v and sinks learn": ({"learned": ["v", "sinks"]}, {"extras": ["terms"]}),
    "huge scores": ({"scale": 1e4, "causal": True}, {}),
}


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_one_device(ranks, case, strategy, count):
    options, sizes = CASES[case]
    ranks.run(count, split_cases.equals_one_device, strategy, options, **sizes)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank(ranks, strategy):
    ranks.run(1, split_cases.equals_one_device, strategy, {"causal": True}, extras=EVERYTHING)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank_on_nccl(gpu, strategy):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sizes = {"length": 301, "dtype": torch.bfloat16, "extras": EVERYTHING}
        split_cases.equals_one_device(None, strategy, {"causal": True}, gpu, **sizes)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("options", "extras"),
    [({"causal": True}, ()), ({"window": (300, 70)}, EVERYTHING)],
    ids=["causal", "everything"],
)
def test_ranks_that_share_a_gpu(ranks, gpu, options, extras, strategy):
    sizes = {"length": 1111, "dtype": torch.bfloat16, "extras": extras}
    ranks.run(3, split_cases.equals_one_device, strategy, options, gpu, **sizes)


def test_ulysses_has_a_second_derivative_and_the_ring_says_that_it_has_none(ranks):
    assert ranks.run(2, split_cases.second_derivative, "ulysses") == (None, None)
    for message in ranks.run(2, split_cases.second_derivative, "ring"):
        assert message.startswith("the ring has no second derivative")


def test_trimmed_blocks(ranks):
    sizes = {"length": 600, "heads": 1, "kv_heads": 1, "extras": ["documents", "dropout"]}
    ranks.run(2, split_cases.equals_one_device, "ring", {"window": (15, 9)}, **sizes)


@pytest.mark.parametrize("extra", ["whole tensors", "scattered segments", "patterns"])
def test_ulysses_takes_what_the_ring_does_not(ranks, extra):
    ranks.run(3, split_cases.equals_one_device, "ulysses", {"causal": True}, length=31, extras=[extra])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_dropout_follows_the_generator_of_rank_0(ranks, strategy):
    expected = dropout_mask((1, 4, 24, 24), 0.5, draw_rng_state(torch.device("cpu")))
    assert ranks.run(2, split_cases.drawn_dropout, strategy) == (expected.tolist(),) * 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_padding_of_shards_is_never_attended_to(ranks, strategy):
    for message in ranks.run(2, split_cases.without_length, strategy, 101):
        assert message.startswith("length is None, but `shard` has padded 101 tokens to these shards' 104")
    assert ranks.run(2, split_cases.without_length, strategy, 101, segments=True) == (None, None)
    assert ranks.run(2, split_cases.without_length, strategy, 100) == (None, None)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_segment_ids_that_were_made_after_sharding_hide_no_padding(ranks, strategy):
    for message in ranks.run(2, split_cases.without_length, strategy, 105, segments="of ones"):
        assert message.startswith("length is None, but `shard` has padded 105 tokens")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_shards_from_a_data_loaders_worker_may_be_padded(ranks, strategy):
    for message in ranks.run(2, split_cases.without_length, strategy, 109, in_worker=True):
        assert message.startswith("length is None, but this process did not cut these shards")
    for hidden in ({"causal": True}, {"segments": True}):
        assert ranks.run(2, split_cases.without_length, strategy, 109, in_worker=True, **hidden) == (
            None,
            None,
        )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lazily_negated_views_and_zero_tensors_have_their_values(ranks, strategy):
    ranks.run(2, split_cases.lazy_tensors, strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_inputs_in_eight_bits(ranks, strategy):
    ranks.run(4, split_cases.eight_bit_keys, strategy)
    ranks.run(4, split_cases.eight_bit_products, strategy)
    ranks.run(2, split_cases.eight_bit_precision, strategy)


def test_shard_and_unshard(ranks):
    assert ranks.run(3, split_cases.round_trip, 9) == ([1, 2, 0, 0], [3, 4, 9, 0], [5, 6, 7, 8])
    assert ranks.run(3, split_cases.round_trip, 2) == ([1, 0], [2, 0], [0, 0])
    assert ranks.run(2, split_cases.round_trip, 0) == ([], [])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_memory_falls_as_ranks_are_added(ranks, strategy):
    two, three, four = (max(ranks.run(count, split_cases.peak_bytes, strategy)) for count in (2, 3, 4))
    assert two > three > four
    assert four < 0.6 * two


def areas(split, options, ids=None):
    """How many scores each rank's blocks hold at each step."""
    blocks, ranks = Blocks(split, DEFAULTS | options, ids), range(split.ranks)
    return {
        (rank, source): sum(len(b.queries) * len(b.keys) for b in blocks.between(rank, source))
        for rank, source in itertools.product(ranks, ranks)
    }


def test_causal_work_is_balanced_and_hidden_blocks_are_left_out():
    split = Split(ranks=4, chunk=1024, length=8192)
    for (rank, source), area in areas(split, {"causal": True}).items():
        assert area == (3 if rank == source else 2) * 1024**2

    assert sum(areas(split, {"causal": True, "window_left": 100}).values()) == 8 * 1024**2 + 7 * 128**2
    ids = 1 + torch.arange(8192)[None] // 2048
    assert sum(areas(split, {}, ids).values()) == 4 * 2048**2


IDS = torch.tensor([[1, 1, 1, 1, 2, 2, 2, 2]] * 2)
REFUSALS = [
    ({}, {"causal": True}, "ValueError: causal is False on rank 0, but True on rank 2"),
    ({}, {"strategy": "star"}, "strategy is 'star'"),
    ({}, {"length": 20}, "length is 24 on rank 0, but 20 on rank 2"),
    ({}, {"sinks": torch.zeros(4)}, "sinks is None on rank 0, but cpu float32 [4] on rank 2"),
    ({}, dict.fromkeys("qkv", torch.zeros(2, 6, 4, 16)), "q is cpu float32 [2, 8, 4, 16] on rank 0"),
    ({}, {"k": torch.zeros(2, 8, 4, 16, requires_grad=True)}, "with a gradient on rank 2"),
    ({}, {"v": None}, "v has type NoneType"),
    ({}, {"k": torch.zeros(2, 6, 4, 16)}, "k has 6 tokens and q 8"),
    ({}, {"softcap": -1.0}, "softcap is -1"),
    (
        {"rng_state": torch.tensor([1, 2])},
        {"rng_state": torch.tensor([1, 3])},
        "rng_state is [1, 2] on rank 0",
    ),
    ({"tensor": torch.zeros(2, 4)}, {"tensor": torch.zeros(2, 6)}, "tensor is cpu float32 [2, 4] on rank 0"),
    (dict.fromkeys("qkv", torch.zeros(2, 7, 4, 16)), {}, "q has 7 tokens"),
    ({"length": 25}, {}, "length is 25"),
    ({"strategy": "ulysses"}, {}, "q has 4 heads; strategy 'ulysses' needs a multiple of the 3 ranks"),
    ({"bias": torch.zeros(24, 24)}, {}, "bias is given, but strategy 'ring' does not take it"),
    ({"relative_bias": torch.zeros(47)}, {}, "relative_bias is given, but strategy 'ring'"),
    (
        {"block_indices": torch.zeros(1, 1, 1, 1, dtype=int)},
        {},
        "block_indices is given, but strategy 'ring'",
    ),
    (
        {"block_indices": torch.tensor([0, 0, 7]).view(1, 3, 1, 1), "strategy": "ulysses", "length": 24}
        | dict.fromkeys("qkv", torch.zeros(2, 8, 3, 16)),
        {},
        "block_indices",
    ),
    ({"score_function": "score"}, {}, "score_function is given, but strategy 'ring'"),
    (
        {"precision": "8bit", "q": torch.zeros(2, 8, 4, 16, requires_grad=True)},
        {},
        "precision is '8bit', which",
    ),
    ({"score_function": "head;" * 127 + "score", "strategy": "ulysses"}, {}, "score_function has"),
    ({"page_table": IDS, "strategy": "ulysses"}, {}, "page_table is given"),
    ({"layout": "thd", **dict.fromkeys("qkv", torch.zeros(8, 4, 16))}, {}, "layout is 'thd'"),
    ({"backend": "reference"}, {}, "partial_keys"),
    ({"backend": "hopper"}, {}, "Unsupported"),
    ({"alibi_slopes": torch.zeros(4, requires_grad=True)}, {}, "no gradient for alibi_slopes"),
    ({"segment_ids_q": IDS, "segment_ids_kv": IDS}, {"segment_ids_kv": IDS + 1}, "segment_ids_kv differs"),
    (
        {"segment_ids_q": 1 + IDS * 0, "segment_ids_kv": 1 + IDS * 0},
        dict.fromkeys(("segment_ids_q", "segment_ids_kv"), IDS),
        "id 1 in several runs",
    ),
]


@pytest.mark.parametrize(("common", "last", "words"), REFUSALS, ids=[words for *_, words in REFUSALS])
def test_every_rank_raises_and_none_hangs(ranks, common, last, words):
    for message in ranks.run(3, split_cases.refusal, common, last):
        assert words in message


@pytest.mark.parametrize(("count", "comm_type"), [(2, "p2p"), (2, "a2a"), (4, "all_gather"), (4, "a2a+p2p")])
def test_transformer_engines_module_gives_one_devices_results(ranks, count, comm_type):
    for seed in range(len(te_cases.FORMS) * (2 if count == 2 else 1)):
        ranks.run(count, te_cases.matches_the_oracle, seed, comm_type=comm_type)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_transformer_engines_module_on_ranks_that_share_a_gpu(ranks, gpu, comm_type):
    for seed in range(len(te_cases.FORMS)):
        ranks.run(2, te_cases.matches_the_oracle, seed, gpu, comm_type)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_transformer_engines_packed_dropout_has_its_gradient_and_no_repeats(ranks, comm_type):
    first, second = ranks.run(2, te_cases.packed_dropout, comm_type)
    assert len({tuple(row) for row in first + second}) == 64


BIAS = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.zeros(1, 1, 4, 4)}
ODD = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), torch.tensor([0, 3, 8]))
TE_REFUSALS = [
    ("ring", {}, "cp_comm_type is 'ring'"),
    ("a2a+p2p", {}, "cp_group must be two groups"),
    ("a2a", {}, "query_layer has 3 heads"),
    ("p2p", {"query_layer": torch.zeros(1, 2, 3, 8)}, "needs the same tokens"),
    ("p2p", BIAS, "core_attention_bias has shape [1, 1, 4, 4]"),
    ("p2p", {"attention_mask": torch.zeros(1, 1, 8, 8) > 0}, "attention_mask has shape [1, 1, 8, 8]"),
    ("p2p", {"attn_mask_type": "padding", "attention_mask": torch.zeros(1, 1, 1, 4) > 0}, "all ranks' 8"),
    ("p2p", {"attn_mask_type": "padding", **ODD, **BIAS}, "no padding type"),
    ("p2p", {"attn_mask_type": "padding", "qkv_format": "thd", **ODD}, "multiples of 4 tokens"),
]


@pytest.mark.parametrize(("comm_type", "keywords", "words"), TE_REFUSALS, ids=[row[2] for row in TE_REFUSALS])
def test_what_transformer_engines_module_cannot_split_is_named(ranks, comm_type, keywords, words):
    for message in ranks.run(2, te_cases.refusal, comm_type, keywords):
        assert words in message
