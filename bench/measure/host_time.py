"""Host time of a small eager call on a GPU, beside PyTorch's own attention.

Calls are issued in short bursts, so that the device's queue never fills and the host never waits for it.
The contenders take turns, and the median burst counts.
"""

import statistics

import torch
import torch.nn.functional as F

from bench.measure.timing import Step, rounded, seconds_per_call
from bench.records import Record
from regard.flash_attn import flash_attn_func
from regard.torch import attention, scaled_dot_product_attention

BURST, ROUNDS = 100, 101


def host_seconds(call: Step) -> float:
    torch.cuda.synchronize()
    return seconds_per_call(call, BURST, "cpu")


def host_time(learning: bool) -> Record:
    q, k, v = (
        torch.randn(1, 128, 4, 64, dtype=torch.bfloat16, device="cuda", requires_grad=learning) for _ in "qkv"
    )
    query, key, value = (tensor.transpose(1, 2) for tensor in (q, k, v))
    calls = {
        "torch": lambda: F.scaled_dot_product_attention(query, key, value, is_causal=True),
        "attention": lambda: attention(q, k, v, causal=True),
        "scaled_dot_product_attention": lambda: scaled_dot_product_attention(
            query, key, value, is_causal=True
        ),
        "flash_attn_func": lambda: flash_attn_func(q, k, v, causal=True),
    }
    rounds = [{name: host_seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: rounded(statistics.median(times[name] for times in rounds)) for name in calls}
