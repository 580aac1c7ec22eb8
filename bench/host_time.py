"""Host time of a small eager call on a GPU, beside PyTorch's own attention.

Calls are issued in short bursts, so that the device's queue never fills and the host never waits for it.
The contenders take turns, and the median burst counts.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import regard.torch

BURST, ROUNDS = 100, 31


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - began) / BURST * 1e6


def compare(learning: bool) -> tuple[float, float]:
    q, k, v = (
        torch.randn(1, 4, 128, 64, dtype=torch.bfloat16, device="cuda", requires_grad=learning) for _ in "qkv"
    )
    calls = (
        lambda: regard.torch.attention(q, k, v, layout="bhsd", causal=True),
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    )
    rounds = [[microseconds(call) for call in calls] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return ours, theirs


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and PyTorch finds none.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name, learning in (("forward", False), ("forward, recording for backward", True)):
        ours, theirs = compare(learning)
        print(f"{name}: Regard {ours:.1f} us, PyTorch {theirs:.1f} us, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
