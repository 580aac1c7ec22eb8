"""Trains a small GPT on the bytes of a text file, once with Regard and once with PyTorch's attention.

Both runs start from the same weights and see the same batches, so their loss curves should agree.

    python examples/train_gpt.py book.txt --plot losses.png
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import regard.torch

HEAD_DIM = 64
BYTES = 256
REPORTS = 10

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def with_regard(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return regard.torch.attention(q, k, v, causal=True)


def with_pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(-3)
        x = x + self.mix(self.attention(q, k, v).flatten(-2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, context: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(torch.randn(context, width) / 10)
        self.blocks = nn.Sequential(*(Block(width, attention) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


class Run(NamedTuple):
    losses: list[float]
    seconds: list[float]


def train(text: Tensor, attention: Attention, settings: argparse.Namespace) -> Run:
    torch.manual_seed(0)
    device = text.device
    model = GPT(settings.layers, settings.heads, settings.context, attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
    windows = text.unfold(0, settings.context + 1, 1)
    run = Run([], [])
    for starts in torch.randint(len(windows), (settings.steps, settings.batch)).to(device):
        began = time.perf_counter()
        batch = windows[starts].long()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.losses.append(loss.item())  # waits for the step to end
        run.seconds.append(time.perf_counter() - began)
    return run


def report(runs: dict[str, Run], steps: int) -> None:
    print(f"{'step':>8}", *(f"{name:>9}" for name in runs))
    for step in sorted({(steps - 1) * part // REPORTS for part in range(REPORTS + 1)}):
        print(f"{step + 1:8}", *(f"{run.losses[step]:9.4f}" for run in runs.values()))
    print(f"{'ms/step':>8}", *(f"{statistics.median(run.seconds) * 1e3:9.2f}" for run in runs.values()))


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure()
    axes = figure.subplots()
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
        axes.plot(run.losses, style, label=name)
    axes.set(xlabel="step", ylabel="loss, in nats per byte")
    axes.legend()
    figure.savefig(path)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="any text file")
    parser.add_argument("--device", default="cuda" if gpu else "cpu")
    parser.add_argument("--plot", type=Path, help="draw the loss curves in this file; needs matplotlib")
    sizes = {"steps": (200, 100), "batch": (8, 4), "context": (2048, 256), "layers": (4, 2), "heads": (6, 2)}
    for name, (on_gpu, on_cpu) in sizes.items():
        parser.add_argument(
            f"--{name}", type=positive, default=on_gpu if gpu else on_cpu, help="default %(default)s"
        )
    settings = parser.parse_args()
    if not settings.text.is_file() or settings.text.stat().st_size <= settings.context:
        parser.error(f"{settings.text} must be a file of more than {settings.context} bytes")

    text = torch.frombuffer(bytearray(settings.text.read_bytes()), dtype=torch.uint8).to(settings.device)
    runs = {}
    for name, attention in (("Regard", with_regard), ("PyTorch", with_pytorch)):
        print(f"Training with {name} on {settings.device}", flush=True)
        runs[name] = train(text, attention, settings)
    report(runs, settings.steps)
    if settings.plot:
        plot(runs, settings.plot)


if __name__ == "__main__":
    main()
