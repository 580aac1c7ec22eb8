"""TransformerEngine's PyTorch module on one device. test_distributed.py has its context parallelism."""

import io
from contextlib import contextmanager

import pytest
import te_cases
import torch
from support import Recorder, assert_same, qkv, revealing_inputs, with_gradients

from regard.torch import attention, dropout_mask
from regard.torch._dropout import draw_rng_state
from regard.transformer_engine.pytorch import DotProductAttention
from regard.xformers.ops import fmha

SEEDS = range(6 * len(te_cases.FORMS))


@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_combinations_match_the_oracle(device, seed):
    te_cases.matches_the_oracle(None, seed, device)


def test_the_seeds_have_each_bias_in_each_format():
    drawn = {(case.layout, case.bias) for case in map(te_cases.Case, SEEDS)}
    assert len(drawn) == 3 * len(te_cases.BIASES)


def test_the_defaults_are_sbhd_and_causal_from_the_top_left(device):
    q, k, v = (tensor.transpose(0, 1) for tensor in qkv(device, queries=5, keys=9))
    expected = attention(q, k, v, layout="sbhd", causal=True, align="top_left").flatten(2)
    assert_same(DotProductAttention(4, 16)(q, k, v), expected)


@pytest.mark.parametrize(("late", "cap"), [(None, 2.0), (0.5, 0.5), (0.0, None)])
def test_a_soft_cap_comes_before_the_bias_and_forward_overrides_it(device, late, cap):
    inputs, bias = qkv(device), torch.randn(1, 4, 19, 19, device=device)
    module = DotProductAttention(4, 16, None, 0.0, "bshd", "no_mask", None, None, 2.0)
    out = module(*inputs, softcap=late, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    assert_same(out, attention(*inputs, softcap=cap, bias=bias).flatten(2))


@pytest.mark.parametrize("axis", [-3, -2])
def test_packed_inputs(device, axis):
    module, (q, k, v) = DotProductAttention(4, 16), qkv(device)
    expected = with_gradients(module, q, k, v)
    for call in (
        lambda q, k, v: module(qkv_layer=torch.stack([q, k, v], axis), qkv_interleave_dim=axis),
        lambda q, k, v: module(q, kv_layer=torch.stack([k, v], axis), qkv_interleave_dim=axis),
    ):
        torch.testing.assert_close(with_gradients(call, q, k, v), expected)


def test_other_spellings_of_mask_types_and_windows():
    inputs, sums = qkv("cpu"), torch.tensor([0, 19, 26], dtype=torch.int32)

    def run(kind, window=None):
        return DotProductAttention(4, 16, None, 0.0, "bshd", kind, window)(*inputs, None, None, sums, sums)

    for kind in ("padding,causal", "causal_padding", "causal,padding"):
        assert_same(run(kind, [-1, 0]), run("padding_causal"))
    assert_same(run("causal", (4, 7)), run("causal", [4, 0]))
    with pytest.warns(UserWarning, match="no window"):
        assert_same(run("no_mask", (-1, 0)), run("no_mask", (-1, -1)))


def test_the_longest_lengths_are_only_hints(device):
    module = DotProductAttention(4, 16, None, 0.0, "thd", "padding_causal")
    inputs, sums = [tensor[0] for tensor in qkv(device)], torch.tensor([0, 7, 19], device=device)
    expected = module(*inputs, None, None, sums, sums)
    for longest in (12, 3, sums.diff().max()):
        torch.testing.assert_close(
            module(*inputs, None, None, sums, sums, None, None, longest, longest), expected
        )


class Tracker:
    """Like Megatron's, on any device: inside `fork`, draws come from a tensor-parallel rank's own seed."""

    def __init__(self, seed):
        self.seed = seed

    @contextmanager
    def fork(self):
        with torch.random.fork_rng():
            torch.manual_seed(self.seed)
            yield


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_draws_from_the_tracker(device, sequence_parallel):
    zeros, identity = revealing_inputs(device, torch.float32, 16)
    parallel = {"sequence_parallel": sequence_parallel, "get_rng_state_tracker": lambda: Tracker(7)}
    module = DotProductAttention(6, 16, None, 0.5, "bshd", "no_mask", tp_size=2, **parallel)
    torch.manual_seed(3)
    kept = module(zeros, zeros, identity).view(2, 16, 3, 16).transpose(1, 2) != 0
    torch.manual_seed(3 if sequence_parallel else 7)
    assert_same(kept, dropout_mask(kept.shape, 0.5, draw_rng_state(kept.device)))
    assert module.eval()(zeros, zeros, identity).all()


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
@pytest.mark.parametrize(
    "extra",
    [
        {"_extra_state": torch.empty(0, dtype=torch.uint8)},
        {"_extra_state": torch.ones(9, dtype=torch.uint8)},
        {"_extra_state": None},
        {"fused_attention._extra_state": io.BytesIO(b"scales")},
        {},
    ],
    ids=["no FP8", "FP8", "None", "release 1.6", "earlier"],
)
def test_checkpoints_of_transformer_engine_load(softmax_type, extra):
    model = torch.nn.ModuleDict({"core_attention": DotProductAttention(4, 16, softmax_type=softmax_type)})
    learned = {"softmax_offset": torch.randn(4)} if softmax_type == "learnable" else {}
    model.load_state_dict({f"core_attention.{name}": value for name, value in (learned | extra).items()})
    saved = model.cpu()["core_attention"].state_dict()
    assert_same(dict(saved), learned | {"_extra_state": torch.empty(0, dtype=torch.uint8)})


def test_autocast_converts_nothing(device):
    with torch.autocast(device, torch.bfloat16):
        assert DotProductAttention(4, 16)(*qkv(device, torch.float16)).dtype == torch.float16


@pytest.mark.parametrize(("allowed", "deterministic"), [("0", True), ("1", False)])
def test_the_variable_for_determinism(monkeypatch, allowed, deterministic):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", allowed)
    with Recorder() as recorder:
        DotProductAttention(4, 16)(*qkv("cpu"))
    assert recorder.calls[0][0].get("deterministic", False) is deterministic


def test_default_slopes_from_inference_serve_training():
    module, inputs = DotProductAttention(5, 16), qkv("cpu", heads=5)
    with torch.inference_mode():
        expected = module(*inputs, core_attention_bias_type="alibi")
    assert_same(with_gradients(lambda *x: module(*x, core_attention_bias_type="alibi"), *inputs)[0], expected)


def test_it_compiles_to_one_graph(device):
    settings = {"softmax_type": "learnable", "return_max_logit": True}
    module = DotProductAttention(4, 16, None, 0.0, "bshd", "padding_causal", (4, 0), **settings).to(device)
    hidden = (torch.arange(19) >= torch.tensor([19, 7]).view(2, 1, 1, 1)).to(device)

    def run(*inputs):
        out, largest = module(*inputs, hidden, core_attention_bias_type="alibi")
        return out + largest.sum()

    compiled, inputs = torch.compile(run, backend="aot_eager", fullgraph=True), qkv(device)
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(run, *inputs))


SUMS, HIDDEN = torch.tensor([0, 19, 38], dtype=torch.int32), torch.zeros(2, 1, 1, 19, dtype=torch.bool)
PACKED = dict.fromkeys(("query_layer", "key_layer", "value_layer"), torch.zeros(38, 4, 16))
REFUSALS = [
    ({"softmax_type": "off_by_one"}, {}, "softmax_type is 'off_by_one'"),
    ({"attention_type": "both"}, {}, "attention_type is 'both'"),
    ({"num_gqa_groups": 3}, {}, "num_gqa_groups is 3"),
    ({"tp_size": 2}, {}, "with 2 heads, of dims 16 and 16"),
    ({"attention_dropout": 2.0}, {}, "attention_dropout is 2"),
    ({}, {"attn_mask_type": "acausal"}, "attn_mask_type is 'acausal'"),
    ({}, {"qkv_format": "bhsd"}, "qkv_format is 'bhsd'"),
    ({}, {"attn_mask_type": "no_mask", "window_size": (4, -1)}, "window_size is"),
    ({}, {"attn_mask_type": "padding"}, "needs attention_mask or both cu_seqlens"),
    ({}, {"attn_mask_type": "padding", "attention_mask": HIDDEN.float()}, "attention_mask is torch.float32"),
    ({}, {"attn_mask_type": "padding", "attention_mask": HIDDEN.mT}, "a padding type needs"),
    ({"attention_type": "cross"}, {"attn_mask_type": "padding", "attention_mask": HIDDEN}, "is one tensor"),
    ({}, {"attention_mask": HIDDEN[0, 0]}, r"attention_mask is torch.bool \[1, 19\]"),
    ({}, {"attention_mask": HIDDEN[..., 1:]}, "^attention_mask"),
    ({}, {"attn_mask_type": "padding", "cu_seqlens_q": 2 * SUMS, "cu_seqlens_kv": SUMS}, "^cu_seqlens_q"),
    ({"qkv_format": "thd"}, PACKED, "'thd' needs a padding type"),
    ({"qkv_format": "thd"}, PACKED | {"attn_mask_type": "padding"}, "needs cu_seqlens_q and cu_seqlens_kv"),
    ({}, {"core_attention_bias": torch.zeros(1, 1, 19, 19)}, "'no_bias', but core_attention_bias is given"),
    ({}, {"core_attention_bias_type": "post_scale_bias"}, "core_attention_bias is None"),
    ({}, {"alibi_slopes": torch.ones(4)}, "alibi_slopes is given"),
    ({}, {"value_layer": None}, "have types Tensor, Tensor, NoneType"),
    ({}, {"kv_layer": torch.zeros(2, 19, 2, 4, 16)}, "or query_layer and kv_layer"),
    ({}, {"inference_params": object()}, "inference_params is given"),
    ({}, {"fp8_output": True}, "fp8_output is given"),
    ({}, {"score_mod": print}, "score_mod"),
    ({}, {"thd_attention_policies": [{}]}, "thd_attention_policies is given"),
    ({"softcap": -1.0}, {}, "softcap is -1"),
    (
        {"softcap": 2.0},
        {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": torch.zeros(1, 1, 19, 19)},
        "softcap is given with a pre_scale_bias",
    ),
]


@pytest.mark.parametrize(("settings", "keywords", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_what_it_cannot_honour_is_named(settings, keywords, message):
    inputs = dict(zip(PACKED, qkv("cpu"), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        DotProductAttention(4, 16, **{"qkv_format": "bshd"} | settings)(**inputs | keywords)


def test_no_call_waits_for_the_device(gpu):
    """While a graph is being captured, any wait is an error. xformers' masks are here too."""
    q, k, v = qkv(gpu, torch.bfloat16, dim=64)
    sums, starts = (torch.tensor(ends, dtype=torch.int32, device=gpu) for ends in ([0, 5, 14], [0, 7, 19]))
    hidden, blocks = HIDDEN.to(gpu), fmha.BlockDiagonalMask.from_seqlens([7, 12], device=gpu)
    module = DotProductAttention(4, 64, None, 0.0, "bshd", "padding_causal", softmax_type="off-by-one")

    def everything():
        return [
            module(q, k, v, hidden, core_attention_bias_type="alibi"),
            module(q, k, v, None, None, sums, sums),
            module(q[0], k[0], v[0], None, "thd", sums, sums, starts, starts),
            fmha.memory_efficient_attention(q[:1], k[:1], v[:1], blocks),
        ]

    expected, graph = everything(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything()
    graph.replay()
    assert_same(results, expected)
