"""Regard as the `core_attention` of Megatron-Core's layers. The ranks' side is in megatron_cases.py."""

import importlib
from importlib.util import find_spec

import pytest
import torch

pytestmark = pytest.mark.skipif(find_spec("megatron") is None, reason="needs megatron-core")

# The unfused layer's mask, whether Regard's layer gets it too, and the settings of both.
CASES = {
    "causal": ("causal", False, {}),
    "causal, with the data loader's mask": ("causal", True, {"num_query_groups": 2}),
    "documents in the mask": ("documents", True, {"softmax_scale": 0.7}),
    "window": ("window", False, {"window_size": (5, 0), "softmax_type": "off-by-one"}),
    "learned offset": ("causal", False, {"softmax_type": "learnable", "num_query_groups": 1}),
    "no mask": (None, False, {"kind": "no_mask", "kv_channels": 16}),
    "padding": ("keys", True, {"kind": "padding"}),
    "cross-attention": ("keys", True, {"kind": "arbitrary", "cross": True}),
}


def run(group, name, *arguments, **keywords):
    """Only the ranks import Megatron, which is slow, and which their side patches."""
    vars(torch.jit).setdefault("script", lambda function: function)  # Megatron names it; PyTorch dropped it
    return getattr(importlib.import_module("megatron_cases"), name)(group, *arguments, **keywords)


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_unfused_attention(ranks, case):
    mask, given, settings = CASES[case]
    ranks.run(1, run, "equals_unfused", mask, given, **settings)


def test_the_spec_in_the_docs(ranks):
    ranks.run(1, run, "documented_spec_equals_unfused")


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
@pytest.mark.parametrize("case", [case for case in CASES if case != "cross-attention"])
def test_context_parallelism(ranks, case, comm_type):
    mask, given, settings = CASES[case]
    ranks.run(2, run, "equals_unfused", mask, given, comm_type, **settings)


@pytest.mark.parametrize("count", [1, 2])
def test_packed_sequences(ranks, count):
    ranks.run(count, run, "packed_equals_unfused")


def test_decoding_under_a_window(ranks):
    ranks.run(1, run, "decoding_equals_unfused")


def test_qk_clipping(ranks):
    ranks.run(1, run, "clipping_meets_the_threshold")


def test_a_distributed_checkpoint_shards_the_offset_by_head(ranks):
    assert ranks.run(2, run, "sharded_offset") == (((4,), (0,), (2,)), ((4,), (2,), (2,)))
