"""What a cache in e4m3 does to the perplexity of GPT-2, on a part of Python's language reference."""

from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from regard.torch import append, attention


def in_8_bits(k: Tensor, v: Tensor) -> dict[str, Any]:
    """Each head's largest value becomes e4m3's. A server would take its descales from a calibration run."""
    k_cache, v_cache = (torch.empty_like(new, dtype=torch.float8_e4m3fn) for new in (k, v))
    descales: dict[str, Any] = {
        f"{name}_descale": new.abs().amax((1, 3)).float() / 448 for name, new in (("k", k), ("v", v))
    }
    append(k, v, k_cache, v_cache, seqlens_kv=k.new_zeros(len(k), dtype=torch.int32), **descales)
    return {"k": k_cache, "v": v_cache, **descales}


@torch.no_grad()
def perplexities(model: Any, ids: Tensor) -> list[float]:
    """With k and v as they are, and in 8 bits."""
    results = []
    for cache in (lambda k, v: {"k": k, "v": v}, in_8_bits):

        def attend(
            module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, cache: Any = cache, **__: Any
        ) -> Any:
            return attention(
                q.transpose(1, 2), **cache(k.transpose(1, 2), v.transpose(1, 2)), causal=True
            ), None

        transformers.AttentionInterface.register("example", attend)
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
