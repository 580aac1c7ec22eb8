"""Context parallelism for a transformers model. The ranks' side of each test is in split_models.py."""

import pytest
import split_models
import torch
from models import small
from ranks import Ranks

from regard.transformers import context_parallel


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("llama", "ring"), ("gemma2", "ring"), ("gpt_oss", "ring"), ("gpt2", "ring"), ("gpt_oss", "ulysses")],
)
def test_logits_loss_and_gradients_are_those_of_one_device(ranks, kind, strategy):
    ranks.run(2, split_models.equals_one_device, kind, strategy)


def test_ranks_that_share_a_gpu(ranks, gpu):
    ranks.run(2, split_models.equals_one_device, "mistral", "ring", gpu)


@pytest.mark.parametrize("kind", ["mistral", "modernbert"])
def test_a_loss_of_the_callers_own(ranks, kind):
    ranks.run(2, split_models.takes_a_loss_of_the_callers_own, kind)


@pytest.mark.parametrize("average_gradients", [False, True])
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_data_parallel_wrappers_and_checkpointing(ranks, wrapper, average_gradients):
    ranks.run(2, split_models.trains_with_checkpointing, wrapper, average_gradients)


def test_inputs_are_refused_by_name_on_all_ranks(ranks):
    ranks.run(2, split_models.refuses_inputs)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "mixes tokens outside attention, in its conv"),
        ("llama4_text", {}, "scales queries by their place"),
        ("llama4_text", {"attn_temperature_tuning": False}, "more than causal or a window"),
        ("bert", {}, "pooler_output is not one for each token"),
        ("mixtral", {"output_router_logits": True}, "aux_loss is not one for each token"),
    ],
)
def test_models_are_refused_by_name(kind, settings, cause):
    with pytest.raises(ValueError, match=f"{split_models.REFUSAL}.*{cause}"):
        context_parallel(small(kind, **settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + x.roll(1, 1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x + torch.arange(4)[:, None],
    ],
    ids=["shift", "mean", "index"],
)
def test_mixing_that_no_config_tells_of_is_found(mix, dtype):
    model = small("llama").to(dtype)
    context_parallel(small("llama").to(dtype))
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: mix(out))
    with pytest.raises(ValueError, match=r"mixes tokens outside attention.*its logits changes"):
        context_parallel(model)
