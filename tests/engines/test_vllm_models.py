"""Whole vLLM engines, with its scheduler and the model runner that it uses on a GPU."""

from contextlib import contextmanager

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from whole_models import (
    PRETRAINED,
    assert_continues,
    assert_greedy,
    pretrained_prompts,
    random_prompts,
    save_random,
)

from regard.vllm import RegardBackend, RegardMLAPrefillBackend

SETTINGS = {"attention_backend": "REGARD", "dtype": "float32", "enforce_eager": True, "block_size": 16}
SETTINGS |= {"max_model_len": 256, "max_num_seqs": 3, "kv_cache_memory_bytes": 2**26}
SETTINGS |= {"compilation_config": {"custom_ops": ["none"]}}


@contextmanager
def engine(model, **settings):
    llm = LLM(model, **SETTINGS | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(llm, requests, tokens=8):
    sampling = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, ignore_eos=True, detokenize=False)
    results = llm.generate(requests, sampling, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    return [
        [(t, found[t].logprob) for t, found in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs
    ]


def check(model, prompts, tokens=8, **settings):
    with engine(model, **settings) as llm:
        answers = generate(llm, [{"prompt_token_ids": prompt} for prompt in prompts], tokens)
    assert_greedy(model, prompts, answers)


def test_a_pretrained_model_gives_transformers_tokens():
    """Prompts are cut into chunks that share steps with decodes, and one finds its start in the cache."""
    check(PRETRAINED, pretrained_prompts(), 16, max_num_batched_tokens=24)


def spy(monkeypatch, owner, name):
    """Gives a list that grows with each call."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or method(*a, **k))
    return calls


def test_drafts_are_verified(monkeypatch):
    steps = spy(monkeypatch, RegardBackend.get_builder_cls(), "build")
    prompts = [prompt[:8] * 3 for prompt in pretrained_prompts()[:2]]
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    check(PRETRAINED, prompts, 12, speculative_config=drafts)
    assert 0 < len(steps) < 12


@pytest.mark.parametrize("name", ["window and softcap", "alibi"])
def test_a_models_options(name, tmp_path, monkeypatch):
    # vLLM's BLOOM has the exact GELU, and transformers' an approximation.
    monkeypatch.setattr("transformers.models.bloom.modeling_bloom.BloomGelu", torch.nn.GELU)
    check(
        save_random(name, tmp_path),
        random_prompts(70, 5, 33),
        skip_tokenizer_init=True,
        max_num_batched_tokens=24,
    )


def test_latent_attention(tmp_path, monkeypatch):
    """The longest prompt is expanded in two steps, and the short ones meet the latent cache."""
    chunks = spy(monkeypatch, RegardMLAPrefillBackend, "run_prefill_context_chunk")
    prompts = random_prompts(5, 150, 400, 33)
    settings = {"attention_backend": "REGARD_MLA", "max_model_len": 512, "max_num_batched_tokens": 300}
    check(save_random("latent", tmp_path), prompts, skip_tokenizer_init=True, **settings)
    assert chunks


def test_a_latent_model_is_sent_to_the_other_back_end(tmp_path):
    with pytest.raises(ValueError, match="needs --attention-backend REGARD_MLA"):
        LLM(save_random("latent", tmp_path), skip_tokenizer_init=True, **SETTINGS)
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize(("name", "backend"), [("one key-value head", "REGARD"), ("latent", "REGARD_MLA")])
def test_a_cache_split_over_two_ranks(name, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    settings = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "attention_backend": backend}
    settings |= {"skip_tokenizer_init": True, "max_num_batched_tokens": 64 if backend == "REGARD_MLA" else 24}
    check(save_random(name, tmp_path), random_prompts(1, 37, 20), 5, **settings)


def test_an_encoder():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A lighthouse stands on a rock.", "Paris"]
    with engine(name, runner="pooling") as llm:
        found = [torch.tensor(result.outputs.embedding) for result in llm.embed(texts, use_tqdm=False)]
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, embedding in zip(texts, found, strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        torch.testing.assert_close(embedding, mean / mean.norm())


def test_cross_attention():
    name, sounds = "openai/whisper-tiny", [torch.randn(16000 * seconds).numpy() / 9 for seconds in (1, 2)]
    processor = transformers.AutoProcessor.from_pretrained(name)
    prompt = processor.tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"])
    requests = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
            "decoder_prompt": {"prompt_token_ids": prompt},
        }
        for sound in sounds
    ]
    with engine(name, kv_cache_memory_bytes=2**28, max_num_batched_tokens=4096) as llm:
        answers = generate(llm, requests, 4)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
    for sound, answer in zip(sounds, answers, strict=True):
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        assert_continues(
            lambda ids, features=features: model(features, decoder_input_ids=ids), prompt, answer
        )
