"""What a cache in e4m3 does to the perplexity of GPT-2, on a part of Python's language reference."""

from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from regard.torch import append, attention


def in_8_bits(k: Tensor, v: Tensor) -> dict[str, Any]:
    """Scales each head's largest value to 448, e4m3's largest. A server would calibrate its descales once."""
    k_cache, v_cache = (torch.empty_like(new, dtype=torch.float8_e4m3fn) for new in (k, v))
    descales: dict[str, Any] = {
        f"{name}_descale": new.abs().amax((1, 3)).float() / 448 for name, new in (("k", k), ("v", v))
    }
    append(k, v, k_cache, v_cache, seqlens_kv=k.new_zeros(len(k), dtype=torch.int32), **descales)
    return {"k": k_cache, "v": v_cache, **descales}


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, small: bool, **__: Any) -> Any:
    """An attention function for transformers, which passes [b, h, s, d] and wants [b, s, h, d] back."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    cache = in_8_bits(k, v) if small else {"k": k, "v": v}
    return attention(q, **cache, causal=True), None


@torch.no_grad()
def perplexities(model: Any, ids: Tensor) -> list[float]:
    """The model's perplexity with k and v as they are, and then with both in 8 bits."""
    results = []
    for small in (False, True):
        transformers.AttentionInterface.register("example", partial(attend, small=small))
        model.set_attn_implementation("example")
        results.append(float(model(ids, labels=ids).loss.exp()))
    return results


if __name__ == "__main__":
    name, text = "openai-community/gpt2", " ".join(topics["specialnames"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text[:30000], return_tensors="pt")["input_ids"]
    found = perplexities(
        transformers.AutoModelForCausalLM.from_pretrained(name), tokens[0, :4096].view(4, 1024)
    )
    print("perplexity {:.2f} in float32, and {:.2f} with the cache in e4m3".format(*found))
