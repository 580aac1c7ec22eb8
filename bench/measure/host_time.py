"""Host time of a small eager call on a GPU, beside PyTorch's own attention.

Calls are issued in short bursts, so that the device's queue never fills and the host never waits for it.
The contenders take turns, and the median burst counts.
"""

import statistics

import torch
import torch.nn.functional as F

from bench.measure.timing import Step, rounded, seconds_per_call
from bench.records import Record
from regard.torch import attention

BURST, ROUNDS = 100, 31


def host_seconds(call: Step) -> float:
    torch.cuda.synchronize()
    return seconds_per_call(call, BURST, "cpu")


def host_time(learning: bool) -> Record:
    q, k, v = (
        torch.randn(1, 4, 128, 64, dtype=torch.bfloat16, device="cuda", requires_grad=learning) for _ in "qkv"
    )
    calls = {
        "regard": lambda: attention(q, k, v, layout="bhsd", causal=True),
        "torch": lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    }
    rounds = [{name: host_seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: rounded(statistics.median(times[name] for times in rounds)) for name in calls}
