"""What `return_max_logit` adds to causal forward."""

from functools import partial

import torch

from bench.measure.timing import median_seconds
from bench.records import Record
from regard.torch import attention


def with_and_without(tokens: int, dim: int, device: str) -> Record:
    q, k, v = torch.randn(3, 4, tokens, 2048 // dim, dim, dtype=torch.bfloat16, device=device)
    forward = partial(attention, q, k, v, causal=True)
    return median_seconds({"without": forward, "with": partial(forward, return_max_logit=True)}, device)
