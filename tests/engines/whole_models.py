"""Models for an engine to serve, and what transformers' eager attention makes of them in float32."""

import torch
import transformers

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STORY = (
    "Once upon a time there was a lighthouse keeper, who lived alone on a rock far out at sea. Every night he"
)
TEXTS = [_STORY, "The capital of France is", _STORY + " climbed the stairs and", "def fibonacci(n):"]

_SMALL = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SMALL |= {"initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = _SMALL | {"intermediate_size": 128, "max_position_embeddings": 512}
_LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "q_lora_rank": None,
}
_DENSE = {
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
_GEMMA = {"num_key_value_heads": 2, "head_dim": 64, "hidden_act": "gelu_pytorch_tanh"}
_GEMMA["final_logit_softcapping"] = None  # whose kernel Triton cannot interpret
RANDOM = {
    "one key-value head": ("llama", _DECODER | {"num_key_value_heads": 1}),
    "window and softcap": (
        "gemma2",
        _DECODER | _GEMMA | {"sliding_window": 12, "attn_logit_softcapping": 1.0},
    ),
    "alibi": ("bloom", _SMALL),
    "latent": ("deepseek_v3", _DECODER | _LATENT | _DENSE | {"num_key_value_heads": 4}),
}


def save_random(name, folder):
    family, sizes = RANDOM[name]
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def random_prompts(*lengths):
    return [torch.randint(3, 256, (length,)).tolist() for length in lengths]


def pretrained_prompts():
    return transformers.AutoTokenizer.from_pretrained(PRETRAINED)(TEXTS).input_ids


def assert_greedy(path, prompts, answers):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_continues(model, prompt, answer)


@torch.no_grad()
def assert_continues(model, prompt, answer):
    """The answer is a list of (token, its log-probability)."""
    tokens, logprobs = map(list, zip(*answer, strict=True))
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1).max(-1)
    assert tokens == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.values, rtol=0, atol=1e-4)
