"""Times the hopper back end's candidate tilings, and writes the fastest to its table.

It needs an H100 and a build with REGARD_HOPPER_TUNING; `make tune-hopper` makes one and runs this.
"""

import argparse
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from typing import Any

import torch

from bench.measure.timing import Step, seconds_per_call
from bench.records import ROOT
from regard.torch import attention

HOPPER = ROOT / "src/backends/hopper"
ROW = re.compile(r"\{Job::(\w+), +Family::(\w+), +(\d+), +(\d+),.*\},")
HEADER = (
    "// Written by `make tune-hopper`, from candidates.inc. The columns are those of Tiling: job, family,\n"
    "// dim, dim_v, consumer warpgroups, columns, the stages of own, qk, vo and bias tiles, and pipelining."
)
GRADIENTS = {"forward": "", "dq": "q", "dkdv": "kv", "dqdkdv": "qkv"}

# (tokens, causal). They are no multiples of a tile, so that no tiling wins by dividing them.
SHAPES = ((450, False), (1100, True), (2700, False), (5000, True))
ROUNDS = 3


@dataclass(frozen=True)
class Purpose:
    job: str
    family: str
    dim: int
    dim_v: int


def purposes_in(table: str) -> Iterator[tuple[Purpose, list[str]]]:
    for (job, family, dim, dim_v), rows in groupby(ROW.finditer(table), key=lambda row: row.groups()):
        yield Purpose(job, family, int(dim), int(dim_v)), [row[0] for row in rows]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def options_for(purpose: Purpose, tokens: int) -> list[dict[str, Any]]:
    if purpose.family == "plain":
        return [{}]
    aligned_bias = random(tokens, tokens + -tokens % 8)[:, :tokens]
    if purpose.family == "lean":
        return [{"bias": aligned_bias}]
    # A lean kernel would take either but for the cap beside it.
    return [{"bias": aligned_bias, "softcap": 30.0}, {"dropout_p": 0.1, "softcap": 100.0}]


def steps_for(purpose: Purpose, count: int, tokens: int, options: dict[str, Any]) -> list[Step]:
    """One for each candidate. Asking for some of the gradients runs only the kernel that makes them."""
    batch, heads = 20000 // tokens, 1536 // max(purpose.dim, 64)
    dims = {"q": purpose.dim, "k": purpose.dim, "v": purpose.dim_v}
    inputs = {name: random(batch, tokens, heads, dim) for name, dim in dims.items()}
    leaves = [inputs[name].requires_grad_() for name in GRADIENTS[purpose.job]]
    dout = random(batch, tokens, heads, purpose.dim_v)
    variant = "fused" if purpose.job == "dqdkdv" else "separate"

    def step_for(number: int) -> Step:
        def forward() -> torch.Tensor:
            backend = f"hopper:{variant}{number or ''}"
            out: torch.Tensor = attention(*inputs.values(), backend=backend, **options)
            return out

        out = forward()
        return (lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)) if leaves else forward

    return [step_for(number) for number in range(count)]


def mean_seconds(purpose: Purpose, count: int) -> list[float]:
    """Of each candidate: the geometric mean, over shapes and options, of its best time."""
    best = []
    for tokens, causal in SHAPES:
        for options in options_for(purpose, tokens):
            steps = steps_for(purpose, count, tokens, options | {"causal": causal})
            times = [seconds_per_call(step, 3, "cuda") for _, step in product(range(ROUNDS), steps)]
            best.append([min(times[number::count]) for number in range(count)])
    return [statistics.geometric_mean(column) for column in zip(*best, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune_hopper", description=__doc__)
    parser.add_argument("--output", type=Path, default=HOPPER / "tilings.inc")
    output = parser.parse_args().output
    chosen = []
    for purpose, rows in purposes_in((HOPPER / "candidates.inc").read_text()):
        seconds = mean_seconds(purpose, len(rows)) if len(rows) > 1 else [1.0]
        for row, time in zip(rows, seconds, strict=True):
            print(f"{min(seconds) / time:.3f} {row}", flush=True)
        chosen.append(rows[seconds.index(min(seconds))])
    output.write_text("\n".join([HEADER, *chosen, ""]))


if __name__ == "__main__":
    main()
