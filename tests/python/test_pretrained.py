"""Pretrained GPT-2 and BERT on real text. The models come from the Hugging Face hub."""

import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from accuracy import check_attention
from models import assert_matches_eager, both_ways
from support import FLOATS
from transformers.integrations.sdpa_attention import sdpa_attention_forward

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
TEXT = " ".join(topics["execmodel"].split())  # from Python's language reference
SENTENCES = [TEXT[:110], TEXT[300:350]]
LAYERS = (0, 4, 11)
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/small_cache.py"))


def load(kind, name):
    model = kind.from_pretrained(name).eval()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() == 1)  # every layer has some, and they cost far less
    return model


@pytest.fixture(scope="module")
def gpt2():
    return load(transformers.AutoModelForCausalLM, GPT2)


def encode(name, texts, device="cpu", **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(texts, padding=True, return_tensors="pt", **settings).to(device))


def record_activations(model, tokens):
    """For each of `LAYERS`: q, k, v, and the language-model loss's gradient in out, scaled to a peak of 1."""
    seen = []

    def recording(module, query, key, value, *arguments, **keywords):
        out, _ = sdpa_attention_forward(module, query, key, value, *arguments, **keywords)
        seen.append((query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), out))
        return out, None

    transformers.AttentionInterface.register("recording", recording)
    model.cpu().set_attn_implementation("recording")
    ids = encode(GPT2, [TEXT], truncation=True, max_length=tokens)["input_ids"]
    douts = torch.autograd.grad(model(ids, labels=ids).loss, [seen[layer][3] for layer in LAYERS])
    return {
        layer: (*(tensor.detach() for tensor in seen[layer][:3]), dout / dout.abs().max())
        for layer, dout in zip(LAYERS, douts, strict=True)
    }


@pytest.fixture(scope="module")
def activations(gpt2):
    return record_activations(gpt2, tokens=200)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_gpt2s_activations_meet_the_accuracy_rule(device, activations, layer, dtype):
    q, k, v, dout = (tensor.to(device, dtype) for tensor in activations[layer])
    check_attention(q=q, k=k, v=v, dout=dout, causal=True, lse_gradient=False)


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("layer", LAYERS)
def test_gpt2s_activations_meet_it_from_an_8_bit_cache(device, activations, layer, queries):
    q, k, v, _ = (tensor.to(device, torch.bfloat16) for tensor in activations[layer])
    check_attention(q=q[:, -queries:], **EXAMPLE["in_8_bits"](k, v), causal=True, learned=())


def test_an_8_bit_cache_barely_moves_gpt2s_perplexity(gpt2):
    exact, small = EXAMPLE["perplexities"](
        gpt2.cpu(), encode(GPT2, [TEXT], truncation=True, max_length=128)["input_ids"]
    )
    assert small != exact
    assert small == pytest.approx(exact, rel=0.03)


def test_gpt2_matches_eager_on_a_padded_batch(device, gpt2):
    assert_matches_eager(gpt2.transformer.to(device), encode(GPT2, SENTENCES, device, padding_side="left"))


def test_gpt2_generates_the_same_tokens(device, gpt2):
    model, inputs = gpt2.to(device), encode(GPT2, SENTENCES, device, padding_side="left")
    ours, eager = both_ways(model, lambda: model.generate(**inputs, max_new_tokens=12, do_sample=False))
    assert ours.tolist() == eager.tolist()


def test_bert_matches_eager_on_a_padded_batch(device):
    assert_matches_eager(load(transformers.AutoModel, BERT).to(device), encode(BERT, SENTENCES, device))
