"""Runs the library on PyTorch's plain tensors, below autograd and the dispatcher."""

import torch
from torch import Tensor

from regard._arguments import Options
from regard._native import run
from regard.torch._private import profiled

Tensors = dict[str, Tensor]

_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int32": torch.int32,
}
_EVENTS = {"forward": "regard::attention", "backward": "regard::attention_backward"}


def launch(
    operation: str, options: Options, tensors: Tensors, results: tuple[str, ...]
) -> tuple[Tensor, ...]:
    with profiled(_EVENTS[operation]):
        return run(operation, options, tensors, results, _allocate, torch.get_num_threads())


def _allocate(q: Tensor, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return q.new_empty_strided(shape, strides, dtype=_DTYPES[dtype])
