"""The first calls with a score function that no built-in kernel covers, and that is therefore compiled."""

import tempfile
import time
from functools import partial

import torch

from bench.measure.process import in_new_process
from bench.measure.timing import rounded
from bench.records import Record
from regard.flex_attention import flex_attention


def _first_calls(device: str) -> Record:
    q, k, v = torch.randn(3, 1, 4, 256, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    gate = torch.rand(256, device=device)

    def finished_at(result: torch.Tensor) -> float:
        result.sum().item()
        return time.perf_counter()

    # A call with no score function first, so that starting the device and autograd is not counted.
    plain = flex_attention(q, k, v)
    assert isinstance(plain, torch.Tensor)
    start = finished_at(torch.autograd.grad(plain.sum(), (q, k, v))[0])
    out = flex_attention(q, k, v, lambda score, b, h, i, j: score * gate[j])
    assert isinstance(out, torch.Tensor)
    middle = finished_at(out)
    end = finished_at(torch.autograd.grad(out.sum(), (q, k, v))[0])
    return {"forward": rounded(middle - start), "backward": rounded(end - middle)}


def first_calls(device: str) -> Record:
    """In a process that compiles the kernels, and then in one that finds them on disk."""
    with tempfile.TemporaryDirectory() as cache:
        measure = partial(in_new_process, partial(_first_calls, device), REGARD_CACHE_DIR=cache)
        return {"compiling": measure(), "from disk": measure()}
