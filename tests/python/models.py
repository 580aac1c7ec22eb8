"""Comparing a transformers model on Regard with the same model on its eager attention."""

import gc

import torch
import transformers
from support import fixed_dout
from transformers.masking_utils import AttentionMaskInterface, eager_mask

import regard.transformers

regard.transformers.register()
# Eager attention takes its softmax in float32, where a float64 model's mask would overflow into NaN.
AttentionMaskInterface.register("eager", lambda **given: eager_mask(**given | {"dtype": torch.float32}))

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
_BOTH_KINDS = ["sliding_attention", "full_attention"]
_SETTINGS = {
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "olmo3": {"sliding_window": 5, "layer_types": _BOTH_KINDS},
    "llama4_text": {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "gemma4_text": {
        "sliding_window": 5,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * _BOTH_KINDS,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 64,
    },
}


def small(kind, **settings):
    """On Regard, in evaluation mode."""
    config = transformers.AutoConfig.for_model(kind, **SMALL | _SETTINGS.get(kind, {}) | settings)
    auto = transformers.AutoModel if "bert" in kind else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation="regard", experts_implementation="eager").eval()


def tokens(model, *shape):
    return torch.randint(1, 64, shape, device=model.device)


def padded(lengths, side):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return mask.flip(1) if side == "left" else mask


def batching(**settings):
    """So small that prompts come in chunks, beside other requests' decoding."""
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    sizes = {page: 4, "num_blocks": 128, "max_batch_tokens": 16}
    return transformers.ContinuousBatchingConfig(**sizes | settings, return_logprobs=True)


def generated_in_batches(model, prompts, count, **settings):
    if model.device.type == "cuda":
        gc.collect()  # an earlier test's graphs must not be freed during a capture
    greedy = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    results = list(model.generate_batch(prompts, greedy, batching(**settings), progress_bar=False).values())
    for result in results:
        if result.error is not None:  # transformers only logs it
            raise RuntimeError(result.error)
    assert len(results) == len(prompts)
    return results


def both_ways(model, function):
    """The function's result with Regard, and with eager attention."""
    results = []
    for implementation in ("regard", "eager"):
        model.set_attn_implementation(implementation)
        results.append(function())
    return results


def assert_matches_eager(model, inputs, mask=None):
    """In the outputs at real tokens and in all gradients. `mask` is one that does not pad those outputs.

    As in the accuracy rule, the error against float64 is at most twice eager's, and thrice in gradients.
    """
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    inputs = inputs if mask is None else inputs | {"attention_mask": mask}

    def run():
        out = model(**inputs)[0][real]
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return out.detach(), *torch.autograd.grad(out, parameters, fixed_dout(out), materialize_grads=True)

    ours, eager = both_ways(model, run)
    model.double()
    exact = run()
    model.float()
    assert _largest_error(ours[:1], exact[:1]) <= 2 * _largest_error(eager[:1], exact[:1])
    assert _largest_error(ours[1:], exact[1:]) <= 3 * _largest_error(eager[1:], exact[1:])


def _largest_error(results, exact):
    """Relative to each tensor's norm. Some, such as the gradient of the keys' bias, are only noise."""
    norms = torch.stack([tensor.norm() for tensor in exact])
    errors = torch.stack([(a - b).norm() for a, b in zip(results, exact, strict=True)])
    return float((errors / norms.clamp(min=norms.median())).max())
