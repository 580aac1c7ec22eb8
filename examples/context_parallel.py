"""Trains an attention layer on a sequence that is split over ranks, beside the same layer on one device.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py
"""

import argparse
import copy
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import regard.distributed
import regard.torch
from regard.distributed import shard

HEADS, KV_HEADS, DIM, WIDTH = 12, 4, 32, 64


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM)
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.project = nn.Linear(HEADS * DIM, WIDTH)

    def forward(self, x: Tensor, documents: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        out = attention(
            q, k, v, causal=True, sinks=self.sinks, segment_ids_q=documents, segment_ids_kv=documents
        )
        y: Tensor = self.project(out.flatten(2))
        return y


def backpropagate(
    layer: Layer, x: Tensor, documents: Tensor, attention: Callable[..., Tensor], length: int
) -> Tensor:
    """These tokens' share of the loss, which is to reproduce x. Padding has document 0."""
    errors = (layer(x, documents, attention) - x).square().mean(-1)
    loss: Tensor = errors[documents != 0].sum() / length
    layer.zero_grad()
    loss.backward()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="ring", choices=("ring", "ulysses"))
    parser.add_argument("--length", type=int, default=1001)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    length, device = arguments.length, arguments.device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    torch.manual_seed(0)  # every rank makes the same layer and the same data
    layer, x = Layer().to(device), torch.randn(1, length, WIDTH).to(device)
    documents = 1 + torch.arange(length, device=device)[None] // 400
    twin = copy.deepcopy(layer)
    optimizer = torch.optim.SGD([*layer.parameters(), *twin.parameters()], lr=2.0)
    attention = partial(regard.distributed.attention, strategy=arguments.strategy, length=length)

    for step in range(arguments.steps):
        loss = backpropagate(layer, shard(x), shard(documents), attention, length)
        for share in (loss, *(parameter.grad for parameter in layer.parameters())):
            dist.all_reduce(share)
        if dist.get_rank() == 0:
            alone = backpropagate(twin, x, documents, regard.torch.attention, length)
            print(f"step {step}: loss {loss:.6f} on {dist.get_world_size()} ranks, {alone:.6f} on one device")
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
