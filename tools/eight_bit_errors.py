"""Prints the errors of 8-bit products on pretrained models' q, k and v, for docs/eight-bit.md.

It needs an sm_90 GPU. Each error is the L2 norm of the difference from float64, in percent of the result's.
"""

from pydoc_data.topics import topics
from typing import Any

import torch

from regard.torch import attention

TEXT = " ".join(topics["specialnames"].split())  # from Python's language reference
QUERIES = 512  # the last ones
# For each model: its tokens, its layers, and how many of their key-value heads.
MODELS = {
    "openai-community/gpt2": (1024, (0, 4, 11), 3),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (2048, (0, 7, 14, 21, 29), 1),
}
Inputs = tuple[torch.Tensor, ...]


def record(name: str) -> dict[str, Inputs]:
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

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
    return {f"{name}, layer {layer}": seen[layer] for layer in layers}


def exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(
        k.shape[1] - q.shape[1]
    )
    wide = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*wide, visible, enable_gqa=True).transpose(1, 2)


def to_e4m3(tensor: torch.Tensor, kv_heads: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Its rounded values, their descale for each key-value head, and what the two stand for."""
    grouped = tensor.float().unflatten(2, (kv_heads, -1))
    descale = grouped.abs().amax((1, 3, 4), keepdim=True) / 448
    rounded = (grouped / descale).to(torch.float8_e4m3fn)
    return rounded.flatten(2, 3), descale.view(-1, kv_heads), (rounded.float() * descale).flatten(2, 3)


def report(name: str, inputs: Inputs, backend: str = "hopper:8bit") -> None:
    options: dict[str, Any] = {"causal": True, "align": "bottom_right", "backend": backend}
    rounded, descales, meant = zip(*(to_e4m3(tensor, inputs[1].shape[2]) for tensor in inputs), strict=True)
    named: dict[str, Any] = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    from_e4m3 = attention(*rounded, **named, **options)
    pairs = {
        "8bit": (attention(*inputs, precision="8bit", **options), exact(*inputs)),
        "e4m3": (from_e4m3, exact(*inputs)),
        "e4m3, against its own inputs": (from_e4m3, exact(*meant)),
    }
    errors = (f"{mode} {100 * (out - want).norm() / want.norm():.1f}" for mode, (out, want) in pairs.items())
    print(f"{name}:", "; ".join(errors))


if __name__ == "__main__":
    for model in MODELS:
        for layer, inputs in record(model).items():
            report(layer, tuple(tensor.cuda() for tensor in inputs))
