"""What a ring costs in computation, measured on one device.

Each rank of a causal ring runs in turn, with its blocks, merges and sums, but with nothing sent.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bench.measure.timing import rounded
from bench.records import Record
from regard._arguments import DEFAULTS
from regard.distributed._ring import Ring, ring_attention
from regard.distributed._split import Split
from regard.torch import attention

HEADS, KV_HEADS, DIM = 16, 4, 128
RUNS = 2
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def make_inputs(tokens: int, device: str) -> list[Tensor]:
    """q, k, v and dout."""
    heads = (HEADS, KV_HEADS, KV_HEADS, HEADS)
    tensors = [torch.randn(1, tokens, n, DIM, dtype=torch.bfloat16, device=device) for n in heads]
    return [*(tensor.requires_grad_() for tensor in tensors[:3]), tensors[3]]


def now(like: Tensor) -> float:
    if like.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(attend: Attention, inputs: Sequence[Tensor]) -> tuple[float, float]:
    """Forward's and backward's, in the fastest run."""
    q, k, v, dout = inputs
    runs = []
    for _ in range(RUNS):
        start, out, middle = now(q), attend(q, k, v), now(q)
        torch.autograd.grad(out, (q, k, v), dout)
        runs.append((rounded(middle - start), rounded(now(q) - middle)))
    return min(runs, key=sum)


def one_rank_of(split: Split, rank: int) -> Attention:
    ring = Ring(rank, split.ranks, pass_on=lambda sent: lambda: sent)
    options = DEFAULTS | {"causal": True, "partial_keys": True}
    return lambda q, k, v: ring_attention(ring, split, options, {"q": q, "k": k, "v": v})[0]


def ring_blocks(tokens: int, ranks: int, device: str) -> Record:
    split = Split.of_shards("a shard", tokens // ranks, ranks, None)
    whole, own = make_inputs(tokens, device), make_inputs(tokens // ranks, device)
    by_rank = [seconds(one_rank_of(split, rank), own) for rank in range(ranks)]
    return {
        "tokens": tokens,
        "ranks": ranks,
        "kv bytes of a rank": own[1].nbytes + own[2].nbytes,
        "seconds": {
            "one device": seconds(partial(attention, causal=True), whole),
            "busiest rank": max(by_rank, key=sum),
            "idlest rank": min(by_rank, key=sum),
        },
    }
