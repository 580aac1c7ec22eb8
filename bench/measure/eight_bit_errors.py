"""The errors of 8-bit products, on pretrained models' q, k and v and on random ones.

Each is the L2 norm of the difference from float64, in percent of the result's.
"""

from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from bench.records import Record
from regard.torch import attention

TEXT = " ".join(topics["specialnames"].split())  # from Python's language reference
QUERIES = 512  # the last ones
# For each model: its tokens, its layers, and how many of their key-value heads.
MODELS = {
    "openai-community/gpt2": (1024, (0, 4, 11), 3),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (2048, (0, 7, 14, 21, 29), 1),
}
Inputs = tuple[torch.Tensor, ...]


def inputs_of_layers(name: str) -> dict[int, Inputs]:
    tokens, layers, kv_heads = MODELS[name]
    seen: list[Inputs] = []

    def recording(module: Any, q: Any, k: Any, v: Any, *arguments: Any, **keywords: Any) -> Any:
        heads = kv_heads * q.shape[1] // k.shape[1]
        kept = q[:, :heads, -QUERIES:], k[:, :kv_heads], v[:, :kv_heads]
        seen.append(tuple(tensor.transpose(1, 2).bfloat16().contiguous() for tensor in kept))
        return sdpa_attention_forward(module, q, k, v, *arguments, **keywords)

    transformers.AttentionInterface.register("recording", recording)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="recording", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        model(tokenizer(TEXT, truncation=True, max_length=tokens, return_tensors="pt")["input_ids"])
    return {layer: seen[layer] for layer in layers}


def exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(
        k.shape[1] - q.shape[1]
    )
    q, k, v = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(1, 2)


def to_e4m3(tensor: torch.Tensor, kv_heads: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Its rounded values, their descale for each key-value head, and what the two stand for."""
    grouped = tensor.float().unflatten(2, (kv_heads, -1))
    descale = grouped.abs().amax((1, 3, 4), keepdim=True) / 448
    rounded = (grouped / descale).to(torch.float8_e4m3fn)
    return rounded.flatten(2, 3), descale.view(-1, kv_heads), (rounded.float() * descale).flatten(2, 3)


def errors(inputs: Inputs, device: str) -> dict[str, float]:
    inputs = tuple(tensor.to(device) for tensor in inputs)
    # These few queries should run as many would: in 8 bits, and with their keys unsplit.
    backend = "hopper:8bit" if device == "cuda" else None
    options: dict[str, Any] = {
        "causal": True,
        "align": "bottom_right",
        "backend": backend,
        "deterministic": True,
    }
    rounded, descales, meant = zip(*(to_e4m3(tensor, inputs[1].shape[2]) for tensor in inputs), strict=True)
    named: dict[str, Any] = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    q, k, v = rounded
    from_e4m3 = attention(q, k, v, **named, **options)
    pairs = {
        "8bit": (attention(inputs[0], inputs[1], inputs[2], precision="8bit", **options), exact(*inputs)),
        "e4m3": (from_e4m3, exact(*inputs)),
        "e4m3, less the inputs' rounding": (from_e4m3, exact(*meant)),
    }
    return {
        form: round(100 * float((out - want).norm() / want.norm()), 2) for form, (out, want) in pairs.items()
    }


def of_model(name: str, device: str) -> Record:
    return {f"layer {layer}": errors(inputs, device) for layer, inputs in inputs_of_layers(name).items()}


def of_random_inputs(keys: int, device: str) -> Record:
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, tokens, 1, 128, dtype=torch.bfloat16) for tokens in (QUERIES, keys, keys))
    inputs = {"as drawn": (q, k, v), "q times 3": (3 * q, k, v), "v plus 3": (q, k, v + 3)}
    return {name: errors(tensors, device) for name, tensors in inputs.items()}
