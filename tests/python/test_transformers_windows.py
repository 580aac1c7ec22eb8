"""A vision layer that loops over its windows or images makes one packed call on Regard."""

from unittest import mock

import pytest
import torch
import transformers
from models import both_ways
from support import fixed_dout
from sweep import working_model

from regard.transformers import _attention

GRIDS = [[1, 12, 10], [1, 4, 6]]  # frames, and patches down and across. Windows have up to 4 by 4
DEPTH = 3
_SIZES = {"depth": DEPTH, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "initializer_range": 0.2}
_OUTER = {"intermediate_size": 32, "out_hidden_size": 32}
_TOWERS = {
    "Qwen2_5_VL": _OUTER | {"window_size": 8, "fullatt_block_indexes": [1]},
    "Qwen2VL": {"embed_dim": 32},
    "Qwen3VL": _OUTER | {"deepstack_visual_indexes": [1], "num_position_embeddings": 16},
    "Glm4v": _OUTER | {"image_size": 8},
}


def tower(name, device):
    config = getattr(transformers, f"{name}Config")(vision_config=_SIZES | _TOWERS[name])
    with torch.device("meta"):
        cls = type(transformers.AutoModel.from_config(config).visual)
    model = cls._from_config(config.vision_config, attn_implementation="regard").to(device).eval()
    grids = torch.tensor(GRIDS, device=device)
    return model, torch.randn(int(grids.prod(1).sum()), 3 * 2 * 2 * 2, device=device), grids


def spied():
    return mock.patch.object(_attention, "attention", wraps=_attention.attention)


@pytest.mark.parametrize("name", _TOWERS)
def test_one_call_for_each_layer_gives_eager_attentions_result(device, name):
    model, patches, grids = tower(name, device)

    def run():
        out = model(patches.requires_grad_(), grids).last_hidden_state
        gradient = torch.autograd.grad(out, patches, fixed_dout(out))[0]
        return out / out.abs().max(), gradient / gradient.abs().max()

    # cuDNN would round the patches' gradient to TF32, which magnifies the last bit.
    with spied() as attention, torch.backends.cudnn.flags(enabled=False):
        torch.testing.assert_close(*both_ways(model, run), rtol=0, atol=1e-4)
    assert [call.kwargs["layout"] for call in attention.mock_calls] == ["thd"] * DEPTH


@torch.no_grad()
def test_a_layer_compiles_whole():
    model, patches, grids = tower("Qwen2_5_VL", "cpu")
    expected = model(patches, grids).last_hidden_state
    model.blocks[0].compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(model(patches, grids).last_hidden_state, expected)


@torch.no_grad()
def test_the_texts_offsets_do_not_replace_the_towers():
    model, _, found = working_model("qwen2_5_vl")
    inputs = found["media"]
    offsets = torch.arange(3) * inputs["input_ids"].shape[1]
    expected = model(**inputs).logits
    model.set_attn_implementation("regard")
    actual = model(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
