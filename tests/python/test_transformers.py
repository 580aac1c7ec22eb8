"""Small, randomly initialised models with attn_implementation="regard", beside their eager attention."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import assert_matches_eager, both_ways, padded, small, tokens
from support import qkv

import regard.torch


@pytest.fixture(params=["llama", "mistral", "gemma2", "gpt_oss"])
def model(request, device):
    return small(request.param).to(device)


@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_padded_batches(model, side):
    inputs = {"input_ids": tokens(model, 3, 14)}
    if side != "none":
        inputs["attention_mask"] = padded([14, 9, 3], side).to(model.device)
    assert_matches_eager(model, inputs)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_packed_batches(device, kind):
    model = small(kind).to(device)
    positions = torch.tensor([[*range(9), *range(5)], [*range(2), *range(12)]], device=model.device)
    assert_matches_eager(
        model, {"input_ids": tokens(model, 2, 14), "position_ids": positions, "use_cache": False}
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_a_cache(model, cache):
    inputs = {"input_ids": tokens(model, 2, 8), "attention_mask": padded([8, 3], "left").to(model.device)}
    settings = {
        "max_new_tokens": 6,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*both_ways(model, lambda: model.generate(**inputs, **settings).logits))


def test_a_prompt_may_continue_from_a_cache(model):
    ids, mask = tokens(model, 2, 14), padded([14, 11], "left").to(model.device)

    def continued():
        cache = model(ids[:, :8], attention_mask=mask[:, :8]).past_key_values
        return model(ids[:, 8:], attention_mask=mask, past_key_values=cache).logits

    torch.testing.assert_close(*both_ways(model, continued))


def test_a_mask_of_the_callers_own(device):
    model = small("llama").to(device)
    assert_matches_eager(
        model, {"input_ids": tokens(model, 2, 14)}, mask=torch.randn(2, 1, 14, 14, device=device)
    )


def test_cross_attention_with_a_learned_position_bias(device):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    model = transformers.T5ForConditionalGeneration(config).to(device).eval()
    inputs = {"input_ids": tokens(model, 2, 9), "decoder_input_ids": tokens(model, 2, 9)}
    assert_matches_eager(model, inputs, mask=padded([9, 4], "right").to(device))


@pytest.mark.parametrize(
    ("kind", "settings"), [("bigbird_pegasus", {"attention_type": "original_full"}), ("nllb-moe", {})]
)
@pytest.mark.parametrize("lengths", [[9, 9], [9, 4]])
def test_models_that_know_only_eager_attention(kind, settings, lengths):
    """One adds its mask to scores in its encoder, and the other's decoder does not say that it is causal."""
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=64, d_model=32, init_std=0.3, **halves, **settings
    )
    ids = torch.randint(3, 64, (2, 9))

    def output(implementation):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
        return model(ids, padded(lengths, "right"), decoder_input_ids=ids)[0]

    torch.testing.assert_close(output("regard"), output("eager"))


@pytest.mark.parametrize("mask", [None, padded([14], "left")], ids=["no mask", "mask"])
def test_the_mask_decides_where_the_layers_disagree(mask):
    model = small("gemma2", use_bidirectional_attention=True)
    inputs = {"input_ids": tokens(model, 1, 14)}
    assert_matches_eager(model, inputs, mask)


@pytest.mark.parametrize("kept", [0, 1, 6])
@pytest.mark.parametrize("mask", [None, padded([14, 9], "left")], ids=["no mask", "mask"])
def test_a_model_that_slices_its_mask(kept, mask):
    model = small("gemma4_text")
    ids = tokens(model, 2, 14)
    torch.testing.assert_close(
        *both_ways(model, lambda: model(ids, mask, logits_to_keep=kept).logits[:, -9:])
    )


def call_as_a_layer(q, k, v, mask=None, **keywords):
    function = transformers.AttentionInterface()["regard"]
    return function(torch.nn.Module(), *(x.transpose(1, 2) for x in (q, k, v)), mask, **keywords)[0]


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({}, {"causal": True}),
        ({"is_causal": False, "sliding_window": 3}, {"window": (2, 2)}),
        ({"is_causal": False, "sliding_window": (3, 1)}, {"window": (3, 1)}),
        ({"is_causal": False, "sliding_window": (-1, 2)}, {"window": (None, 2)}),
    ],
)
def test_a_layer_with_no_mask_says_what_is_visible(device, keywords, options):
    q, k, v = qkv(device)
    torch.testing.assert_close(
        call_as_a_layer(q, k, v, **keywords), regard.torch.attention(q, k, v, **options)
    )


def test_a_layers_own_offsets(device):
    q, k, v = qkv(device, batch=1)
    offsets = torch.tensor([0, 7, 19], device=device)
    alone = [call_as_a_layer(*parts) for parts in zip(*(x.split([7, 12], 1) for x in (q, k, v)), strict=True)]
    packed = call_as_a_layer(q, k, v, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    torch.testing.assert_close(packed, torch.cat(alone, 1))


def test_a_window_with_two_sides_narrows_a_models_mask():
    model = small("bert")
    ids, distance = tokens(model, 1, 14), torch.arange(14) - torch.arange(14)[:, None]
    band = ((distance >= -3) & (distance <= 1))[None, None]
    torch.testing.assert_close(model(ids, sliding_window=(3, 1))[0], model(ids, band)[0])


def test_sparse_attentions_indices(device):
    q, k, v = qkv(device)
    indices = torch.randint(-1, 19, (2, 19, 5), device=device)
    selected = F.one_hot(indices + 1, 20).any(2)[:, None, :, 1:]
    sparse = call_as_a_layer(q, k, v, is_causal=False, indices=indices)
    torch.testing.assert_close(sparse, regard.torch.attention(q, k, v, mask=selected))


def test_attention_weights(model):
    ids, mask = tokens(model, 2, 14), padded([14, 11], "right").to(model.device)
    torch.testing.assert_close(*both_ways(model, lambda: model(ids, mask, output_attentions=True).attentions))


def test_attention_weights_are_those_that_dropout_left(device):
    q, k, v = (x.transpose(1, 2) for x in qkv(device))
    function = transformers.AttentionInterface()["regard"]
    out, weights = function(torch.nn.Module(), q, k, v, None, dropout=0.5, output_attentions=True)
    torch.testing.assert_close(out.transpose(1, 2), weights @ v)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("bloom", "no layer of BloomModel calls"),
        ("deberta-v2", "no layer of DebertaV2Model calls"),
        ("speecht5", "no layer of SpeechT5Model calls"),
        ("git", "GitConfig, whose layers take their attention from GIT_SELF_ATTENTION_CLASSES"),
        ("sam", "SamVisionConfig, whose layers take their attention from SAM_VISION_ATTENTION_CLASSES"),
    ],
)
def test_a_model_with_attention_code_of_its_own_is_refused_as_it_loads(kind, cause):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"), pytest.raises(ValueError, match=cause):
        transformers.AutoModel.from_config(config, attn_implementation="regard")


def test_such_a_part_may_be_left_out():
    parts = {"": "regard", "vision_config": "sdpa"}
    with torch.device("meta"):
        model = transformers.SamModel._from_config(transformers.SamConfig(), attn_implementation=parts)
    assert model.mask_decoder.config._attn_implementation == "regard"


def test_other_implementations_are_left_alone():
    model = small("llama")
    model.set_attn_implementation("eager")
    ids, positions = tokens(model, 1, 14), torch.arange(14)[None] % 9
    joined = model(ids, torch.ones(14, 14).tril().log()[None, None], positions).logits
    torch.testing.assert_close(model(ids, position_ids=positions).logits, joined)
