"""Host time of small eager calls on a GPU, beside PyTorch's own attention.

Calls are issued in short bursts, so that the device's queue never fills and the host never waits for it.
The contenders take turns, and the median burst counts.
"""

import itertools
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.measure.timing import Step, rounded, seconds_per_call
from bench.records import Record
from regard.flash_attn import flash_attn_func
from regard.torch import attention, scaled_dot_product_attention

BURST, ROUNDS = 100, 101
Attend = Callable[..., Any]


def random_tokens(tokens: int, layout: str, device: str) -> Tensor:
    shape = (1, tokens, 4, 64) if layout == "bshd" else (1, 4, tokens, 64)
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def inference(attend: Attend, layout: str, device: str) -> Step:
    return partial(attend, *(random_tokens(128, layout, device) for _ in "qkv"))


def training(attend: Attend, layout: str, device: str) -> Step:
    """Forward and backward."""
    leaves = [random_tokens(128, layout, device).requires_grad_() for _ in "qkv"]
    dout = random_tokens(128, layout, device)
    return lambda: torch.autograd.grad(attend(*leaves), leaves, dout)


def new_shape(attend: Attend, layout: str, device: str) -> Step:
    """One query and a growing cache, of more lengths than Regard keeps plans for."""
    q, cache = (random_tokens(tokens, layout, device) for tokens in (1, 2100))
    keys = itertools.cycle([cache.narrow(layout.index("s"), 0, length) for length in range(100, 2100)])
    return lambda: attend(q, k := next(keys), k)


def host_seconds(call: Step, device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return seconds_per_call(call, BURST, "cpu")


def host_time(case: Callable[[Attend, str, str], Step], device: str) -> Record:
    causal = case is not new_shape
    contenders: dict[str, tuple[Attend, str]] = {
        "torch": (partial(F.scaled_dot_product_attention, is_causal=causal), "bhsd"),
        "attention": (partial(attention, causal=causal), "bshd"),
        "scaled_dot_product_attention": (partial(scaled_dot_product_attention, is_causal=causal), "bhsd"),
        "flash_attn_func": (partial(flash_attn_func, causal=causal), "bshd"),
    }
    calls = {name: case(attend, layout, device) for name, (attend, layout) in contenders.items()}
    # PyTorch may pick cuDNN, which takes half a second to plan each new shape.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if case is new_shape else nullcontext():
        rounds = [{name: host_seconds(call, device) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: rounded(statistics.median(times[name] for times in rounds)) for name in calls}
