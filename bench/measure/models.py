"""Whole Llamas of random weights in transformers, on Regard and on PyTorch's own attention. In wall time."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import regard.transformers
from bench.measure.timing import ROUNDS, Step, rounded
from bench.records import Record

Sizes = Mapping[str, int]

# So small that the GPU waits for the host.
SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "vocab_size": 8000}
SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 4}
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 64000}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def _llama(sizes: Sizes, implementation: str, device: str) -> Any:
    regard.transformers.register()
    torch.manual_seed(0)
    config = transformers.LlamaConfig.from_dict(dict(sizes))
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=torch.bfloat16
        )


def _wall_seconds(steps: Mapping[str, Step], rounds: int, device: str) -> dict[str, float]:
    """The steps take turns. Their first round is left out, since it loads kernels."""

    def seconds(step: Step) -> float:
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    times = [{name: seconds(step) for name, step in steps.items()} for _ in range(1 + rounds)]
    return {name: rounded(statistics.median(turn[name] for turn in times[1:])) for name in steps}


def _beside_sdpa(step_of: Callable[[Any], Step], sizes: Sizes, device: str) -> dict[str, float]:
    steps = {name: step_of(_llama(sizes, name, device)) for name in ("regard", "sdpa")}
    return _wall_seconds(steps, ROUNDS, device)


def train(sizes: Sizes, device: str, tokens: int = 512) -> Record:
    ids = torch.randint(sizes["vocab_size"], (4, tokens), device=device)

    def step_of(model: Any) -> Step:
        return lambda: model(ids, labels=ids, use_cache=False).loss.backward()

    return {"tokens": ids.numel(), "seconds": _beside_sdpa(step_of, sizes, device)}


def generate(sizes: Sizes, device: str, prompt: int = 500, new: int = 16) -> Record:
    ids = torch.randint(sizes["vocab_size"], (1, prompt), device=device)
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}

    def step_of(model: Any) -> Step:
        return lambda: model.eval().generate(ids, attention_mask=ids >= 0, **options)

    # PyTorch may pick cuDNN, which takes half a second to plan each new shape.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return {"tokens": new, "seconds": _beside_sdpa(step_of, sizes, device)}


def generate_batch(sizes: Sizes, device: str, prompts: int = 64, longest: int = 768, new: int = 96) -> Record:
    """Continuous batching of prompts of mixed lengths. Setting it up and capturing its graphs are counted."""
    draw = random.Random(0)
    inputs = [draw.choices(range(sizes["vocab_size"]), k=draw.randint(16, longest)) for _ in range(prompts)]
    generation = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)

    def step(implementation: str, **settings: Any) -> Step:
        model = _llama(sizes, implementation, device).eval()

        def run() -> None:
            batching = transformers.ContinuousBatchingConfig(
                num_blocks=5 * prompts, max_batch_tokens=2048, **settings
            )
            results = model.generate_batch(inputs, generation, batching, progress_bar=False)
            if sum(len(result.generated_tokens) for result in results.values()) != prompts * new:
                raise ValueError(f"some requests did not finish on {implementation}")

        return run

    steps = {
        "regard": step("regard"),
        "regard without graphs": step("regard", use_cuda_graph=False),
        "sdpa": step("sdpa"),
    }
    return {"tokens": prompts * new, "seconds": _wall_seconds(steps, 1, device)}
