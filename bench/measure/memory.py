"""The peak memory of a forward and a backward pass, beyond their inputs and results."""

import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.records import Record
from regard.torch import attention, explain

Arguments = dict[str, Any]


def causal(tokens: int, heads: int, dim: int, dtype: torch.dtype, device: str) -> Arguments:
    qkv = {name: torch.randn(1, tokens, heads, dim, dtype=dtype, device=device) for name in "qkv"}
    return {name: tensor.requires_grad_() for name, tensor in qkv.items()} | {"causal": True}


def triangle(tokens: int, device: str) -> Arguments:
    """A protein model's triangle attention: a learned pair bias with heads innermost, and a key mask."""

    def learned(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)

    return {name: learned(tokens, tokens, 4, 32) for name in "qkv"} | {
        "bias": learned(1, tokens, tokens, 4).permute(0, 3, 1, 2),
        "mask": torch.rand(tokens, 1, 1, tokens, device=device) < 0.9,
    }


def reset_peak(device: torch.device) -> None:
    gc.collect()  # what earlier cases left must not be freed during this one
    if device.type == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.reset_peak_memory_stats()


def peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def extra_memory(make_arguments: Callable[[], Arguments]) -> Record:
    arguments = make_arguments()
    q = arguments["q"]
    dout = torch.randn_like(q)
    learned = [value for value in arguments.values() if isinstance(value, Tensor) and value.requires_grad]
    one = torch.ones(1, requires_grad=True)
    torch.autograd.grad(one, one, one)  # autograd's first use imports a great deal
    reset_peak(q.device)
    before = peak_bytes(q.device)
    out = attention(**arguments)
    results = (out, *torch.autograd.grad(out, learned, dout))
    extra = peak_bytes(q.device) - before - sum(result.nbytes for result in results)
    return {"backend": explain(**arguments).backend, "q bytes": q.nbytes, "extra bytes": extra}
