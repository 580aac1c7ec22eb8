"""What the ring costs in computation, measured on one GPU.

Each rank of a causal ring runs in turn, with its blocks, merges and sums, but with nothing sent. The busiest
is compared with its share of the one-device time. Then both strategies run on NCCL with one rank.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import regard.distributed
import regard.torch
from regard._options import Options
from regard.distributed._ring import Ring, ring_attention
from regard.distributed._split import Split

LINKS = {"450 GB/s": 450e9, "50 GB/s": 50e9}  # one way: NVLink 4, and 400 Gb/s InfiniBand
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=262144, help="in the whole sequence")
    parser.add_argument("--ranks", type=int, default=8, help="in the ring")
    parser.add_argument("--heads", type=int, default=16, help="of queries")
    parser.add_argument("--kv-heads", type=int, default=4, help="of keys and values")
    parser.add_argument("--dim", type=int, default=128, help="of a head")
    parser.add_argument("--repeats", type=int, default=2, help="of each timing; the best counts")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cpu uses gloo")
    return parser.parse_args()


def make_inputs(sizes: argparse.Namespace, tokens: int) -> list[Tensor]:
    """q, k, v and dout."""
    heads = (sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads)
    tensors = [torch.randn(1, tokens, n, sizes.dim, dtype=torch.bfloat16, device=sizes.device) for n in heads]
    return [*(tensor.requires_grad_() for tensor in tensors[:3]), tensors[3]]


def now(like: Tensor) -> float:
    if like.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(attention: Attention, inputs: Sequence[Tensor], repeats: int) -> tuple[float, float]:
    """Forward's and backward's, in the fastest run."""
    q, k, v, dout = inputs
    runs = []
    for _ in range(repeats):
        start, out, middle = now(q), attention(q, k, v), now(q)
        torch.autograd.grad(out, (q, k, v), dout)
        runs.append((middle - start, now(q) - middle))
    return min(runs, key=sum)


def one_rank_of(split: Split, rank: int) -> Attention:
    ring = Ring(rank, split.ranks, pass_on=lambda sent: lambda: sent)
    return lambda q, k, v: ring_attention(ring, split, Options(causal=True), {"q": q, "k": k, "v": v})[0]


def report(name: str, times: Sequence[float]) -> None:
    print(f"{name:<14}{times[0] * 1e3:>12.1f}{times[1] * 1e3:>13.1f}{sum(times) * 1e3:>10.1f}")


def compare_with_one_device(sizes: argparse.Namespace) -> None:
    split = Split.of_shards("a shard", sizes.tokens // sizes.ranks, sizes.ranks, None)
    whole, own = make_inputs(sizes, split.length), make_inputs(sizes, 2 * split.chunk)
    print(regard.torch.explain(*whole[:3], causal=True).kernel)
    seconds(one_rank_of(split, 0), own, 1)
    ranks = [seconds(one_rank_of(split, rank), own, sizes.repeats) for rank in range(sizes.ranks)]
    alone = seconds(partial(regard.torch.attention, causal=True), whole, sizes.repeats)
    busiest = max(ranks, key=sum)

    print(f"{'':<14}{'forward ms':>12}{'backward ms':>13}{'both ms':>10}")
    report("one device", alone)
    report("busiest rank", busiest)
    report("idlest rank", min(ranks, key=sum))
    print(f"busiest rank / (one device / {sizes.ranks}): {sum(busiest) * sizes.ranks / sum(alone):.3f}")

    # A step's time grows with the square of the length, and its bytes in proportion. Backward sends
    # float32 sums for k and v as well as k and v.
    kv_bytes = own[1].nbytes + own[2].nbytes
    per_second = max(kv_bytes / busiest[0], 3 * kv_bytes / busiest[1]) * sizes.ranks
    for name, bandwidth in LINKS.items():
        print(f"at {name}, sending hides above {2 * split.chunk * per_second / bandwidth:.0f} tokens a rank")


def run_on_a_group_of_one(sizes: argparse.Namespace) -> None:
    backend = dist.get_default_backend_for_device(sizes.device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    q, k, v, dout = make_inputs(sizes, sizes.tokens // sizes.ranks)

    def results(attention: Attention) -> list[Tensor]:
        out = attention(q, k, v)
        return [result.float() for result in (out.detach(), *torch.autograd.grad(out, (q, k, v), dout))]

    expected = results(partial(regard.torch.attention, causal=True))
    for strategy in ("ring", "ulysses"):
        actual = results(partial(regard.distributed.attention, causal=True, strategy=strategy))
        worst = max(float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True))
        print(f"{strategy} on {backend}, one rank: out, dq, dk and dv are within {worst:.1e} of one device's")
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = parse_arguments()
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", "bfloat16", vars(arguments))
    compare_with_one_device(arguments)
    run_on_a_group_of_one(arguments)
