"""Small, randomly initialised models with attn_implementation="regard", beside their eager attention."""

import pytest
import torch
import transformers
from models import assert_matches_eager, both_ways, padded
from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention

from regard.transformers._masks import Pattern

SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def small(kind, device):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device)


@pytest.fixture(params=MODELS)
def model(request, device):
    return small(request.param, device)


def tokens(model, *shape):
    return torch.randint(1, 64, shape, device=model.device)


@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_padded_batches(model, side):
    inputs = {"input_ids": tokens(model, 3, 14)}
    if side != "none":
        inputs["attention_mask"] = padded([14, 9, 3], side).to(model.device)
    assert_matches_eager(model, inputs)


def test_packed_batches(model):
    positions = torch.tensor([[*range(9), *range(5)], [*range(2), *range(12)]], device=model.device)
    assert_matches_eager(
        model, {"input_ids": tokens(model, 2, 14), "position_ids": positions, "use_cache": False}
    )


@pytest.mark.parametrize("offsets", [False, True], ids=["positions", "offsets"])
def test_a_flattened_batchs_documents_stay_apart_with_a_cache(model, offsets):
    ids, starts = tokens(model, 1, 14), torch.tensor([0, 9, 14], device=model.device)
    positions = torch.tensor([[*range(9), *range(5)]], device=model.device)
    model.set_attn_implementation("eager")
    expected = torch.cat([model(part).logits for part in ids.split([9, 5], 1)], 1)
    model.set_attn_implementation("regard")
    packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} if offsets else {}
    packed = model(ids, position_ids=positions, use_cache=True, **packing)
    torch.testing.assert_close(packed.logits, expected)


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
    model = small("llama", device)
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


def test_is_causal_means_nothing_to_a_model_that_knows_only_eager_attention():
    config = transformers.BridgeTowerTextConfig(hidden_size=32, num_attention_heads=4)
    layer = BridgeTowerSelfAttention(config, is_causal=True).eval()
    x, outputs = torch.randn(2, 9, 32), []
    for implementation in ("regard", "eager"):
        config._attn_implementation = implementation
        outputs.append(layer(x)[0])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("packed", [False, True])
def test_known_masks_are_not_spelled_out(packed):
    model, masks = small("mistral", "cpu"), []
    model.set_attn_implementation("regard")
    layer = model.model.layers[0].self_attn
    layer.register_forward_pre_hook(
        lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
    )
    inputs = (
        {"position_ids": torch.arange(14)[None] % 9} if packed else {"attention_mask": padded([14], "left")}
    )
    model(tokens(model, 1, 14), use_cache=False, **inputs)
    assert isinstance(masks[0], Pattern)
    assert (masks[0].causal, masks[0].left, masks[0].segment_ids is not None) == (True, 4, packed)


def test_a_model_compiles_whole():
    model = small("gemma2", "cpu")
    inputs = {
        "input_ids": tokens(model, 2, 14),
        "attention_mask": padded([14, 9], "right"),
        "use_cache": False,
    }
    model.set_attn_implementation("regard")
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)


def test_attention_weights_are_refused_by_name():
    model = small("llama", "cpu")
    model.set_attn_implementation("regard")
    with pytest.raises(ValueError, match="output_attentions"):
        model(tokens(model, 1, 4), output_attentions=True)


def test_a_model_with_attention_code_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="regard")
    with pytest.raises(ValueError, match="BloomConfig"):
        model(tokens(model, 1, 4))
