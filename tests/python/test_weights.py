"""`regard.torch.weights`, against the oracle."""

from functools import partial

import numpy as np
import pytest
import torch
from calls import calls
from hypothesis import given, settings
from oracle import unfused
from support import assert_same, qkv, with_gradients

from regard._arguments import DEFAULTS, INPUTS
from regard.torch import attention, weights


@settings(max_examples=60)
@given(calls("cpu", patterns=True))
def test_they_are_the_oracles_under_any_options(call):
    call = {name: value for name, value in call.items() if not name.startswith("score_")}
    expected = unfused(**call).kept.float()
    call.pop("v")
    actual = weights(**call)
    queries, keys = expected.shape[2:]
    torch.testing.assert_close(actual[..., :queries, :keys], expected)
    assert actual.count_nonzero() == actual[..., :queries, :keys].count_nonzero()


@pytest.mark.parametrize("queries", [[7, 0, -1], slice(3, None, 5), torch.tensor([4])], ids=str)
def test_chosen_queries_keep_their_places(device, queries):
    q, k, _ = qkv(device, keys=23, kv_heads=2)
    options = {"window": (5, 1), "alibi_slopes": torch.rand(4, device=device), "dropout_p": 0.2}
    options |= {"bias": torch.randn(19, 23, device=device), "rng_state": torch.tensor([1, 2], device=device)}
    torch.testing.assert_close(
        weights(q, k, queries=queries, **options), weights(q, k, **options)[:, :, queries]
    )


def test_they_give_attentions_result_and_gradients(device):
    def by_weights(q, k, v, sinks):
        return torch.einsum("bhij,bjhd->bihd", weights(q, k, sinks=sinks, causal=True), v)

    inputs = *qkv(device, keys=12), torch.randn(4, device=device)
    expected = with_gradients(lambda q, k, v, sinks: attention(q, k, v, sinks=sinks, causal=True), *inputs)
    torch.testing.assert_close(with_gradients(by_weights, *inputs), expected)


def test_keys_may_be_wider_than_any_v(device):
    q, k, _ = qkv(device, queries=2, keys=9, kv_heads=1, dim=576)
    scores = torch.einsum("bihd,bjd->bhij", q.double(), k[:, :, 0].double()) / 24
    torch.testing.assert_close(weights(q, k), scores.softmax(-1).float())


@pytest.mark.parametrize(
    "options",
    [
        {"window": (2**70, 0)},
        {"window": (1, 2**63)},
        {"window": (np.uint8(2), np.uint64(1))},
        {"softcap": 2**70},
        {"dropout_p": np.float16(0.3), "rng_state": torch.tensor([1, 2])},
    ],
    ids=str,
)
def test_numbers_mean_what_they_do_to_attention(options):
    q, k, v = qkv("cpu")
    out = torch.einsum("bhij,bjhd->bihd", weights(q, k, **options), v)
    torch.testing.assert_close(out, attention(q, k, v, **options))


def test_there_may_be_no_heads_and_no_pages():
    q, k, _ = qkv("cpu")
    assert weights(q[:, :, :0], k[:, :, :0]).shape == (2, 0, 19, 19)
    zeros = torch.zeros(2, 1, dtype=torch.int32)
    assert_same(weights(q, k[:0], page_table=zeros, seqlens_kv=zeros[:, 0]), torch.zeros(2, 4, 19, 19))


def test_no_argument_is_newer_than_the_unfused_arithmetic():
    """It declares no features, and would ignore a new row of the table."""
    assert (INPUTS[-1], list(DEFAULTS)[-1]) == ("score_integers", "score_function")


def test_autocast_does_not_round_them(device):
    q, k, _ = qkv(device)
    expected = weights(q, k)
    with torch.autocast(device):
        assert_same(weights(q, k), expected)


def test_bad_calls_get_attentions_errors():
    call = partial(weights, *qkv("cpu")[:2])
    with pytest.raises(ValueError, match=r"seqlens_kv\[1\] is 20"):
        call(seqlens_kv=torch.tensor([3, 20]))
    for name, value in {"return_lse": True, "return_max_logit": True, "out": qkv("cpu")[0]}.items():
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
            call(**{name: value})
    with pytest.raises(TypeError, match="queries has elements of type"):
        call(queries=[1.5])
    with pytest.raises(NotImplementedError, match="score_function is given"):
        call(score_function="score")


def test_a_gpu_gives_nan_for_a_sequence_longer_than_its_room(gpu):
    q, k, _ = (tensor[0] for tensor in qkv(gpu))
    starts = torch.tensor([0, 7, 19], device=gpu)
    packed = partial(weights, q, k, layout="thd", cu_seqlens_q=starts, cu_seqlens_kv=starts)
    cut = packed(max_seqlen_q=12, max_seqlen_kv=8)
    torch.testing.assert_close(cut[0], packed()[0, ..., :8])
    assert cut[1].isnan().all()
