"""Forward mode with the value, and the passes of a gradient penalty, beside PyTorch's unfused attention."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.measure.expected import require_close
from bench.measure.timing import median_seconds
from bench.records import Record
from regard.torch import attention

Attend = Callable[..., Tensor]

SHAPES = {"image": ((16, 16, 1024, 64), False), "causal": ((1, 16, 4096, 128), True)}
"""[batch, heads, tokens, dim], and whether it is causal."""


def jvp(attend: Attend, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Tensor:
    tangent: Tensor = torch.func.jvp(attend, tuple(inputs), tuple(tangents))[1]
    return tangent


def second(attend: Attend, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Tensor:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    first = torch.autograd.grad(attend(*leaves), leaves, tangents[0], create_graph=True)
    return torch.autograd.grad(first, leaves, tangents)[0]


def race_derivative(derive: Callable[..., Tensor], shape: Sequence[int], causal: bool, device: str) -> Record:
    def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    tensors = [[torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in "qkv"] for _ in range(2)]
    contenders = {"regard": partial(attention, layout="bhsd", causal=causal), "unfused": unfused}
    steps = {name: partial(derive, attend, *tensors) for name, attend in contenders.items()}
    require_close(steps["regard"](), steps["unfused"](), 2e-2)
    batch, heads, tokens, dim = shape
    # PyTorch's transforms take so long that the host can queue only a few calls ahead of a burst.
    seconds = median_seconds(steps, device, most_calls=3)
    return {"sizes": f"{batch}, {tokens}, {heads}, {dim}", "seconds": seconds}
