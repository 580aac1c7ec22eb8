"""Whole SGLang engines, with its scheduler, its pools and its cache of prefixes."""

import pytest
import sglang
from whole_models import PRETRAINED, assert_greedy, pretrained_prompts, random_prompts, save_random

SETTINGS = {
    "attention_backend": "regard",
    "device": "cpu",
    "dtype": "float32",
    "disable_overlap_schedule": True,
}
SETTINGS |= {
    "max_total_tokens": 2048,
    "context_length": 256,
    "max_running_requests": 3,
    "skip_tokenizer_init": True,
}
SETTINGS |= {"chunked_prefill_size": 32, "disable_cuda_graph": True, "enable_mixed_chunk": True}


def check(model, prompts, tokens=8, **settings):
    engine = sglang.Engine(model_path=model, **SETTINGS | settings)
    try:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        results = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
    finally:
        engine.shutdown()
    infos = [result["meta_info"] for result in results]
    answers = [[(token, logprob) for logprob, token, _ in info["output_token_logprobs"]] for info in infos]
    assert_greedy(model, prompts, answers)
    return infos


def test_a_pretrained_model_gives_transformers_tokens():
    prompts = pretrained_prompts()
    infos = check(PRETRAINED, [*prompts, prompts[0]], 16)
    assert infos[-1]["cached_tokens"] > 0


@pytest.mark.parametrize(("name", "page_size"), [("window and softcap", 16), ("latent", 1)])
def test_a_models_options(name, page_size, tmp_path):
    check(save_random(name, tmp_path), random_prompts(20, 70, 5, 33), page_size=page_size)


@pytest.mark.parametrize("branches", [1, 2])
def test_drafts_are_verified(branches, tmp_path):
    """The model drafts for itself, on another back end."""
    model = save_random("one key-value head", tmp_path)
    drafts = {"algorithm": "STANDALONE", "draft_model_path": model, "draft_attention_backend": "triton"}
    drafts |= {"num_steps": 3, "eagle_topk": branches, "num_draft_tokens": 2 + 2 * branches}
    settings = {f"speculative_{name}": value for name, value in drafts.items()}
    infos = check(model, random_prompts(20, 5), enable_mixed_chunk=False, **settings)
    assert all(info["spec_verify_ct"] < 7 for info in infos)
