"""The private names of PyTorch's that only this package needs, each with the reason for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.nn.attention import flex_attention as stock

from regard.torch._private import TRACED_TYPES, outside_dispatch_modes


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler is tracing, or the tensor is fake or meta, so that its values cannot be read."""
    return torch.compiler.is_compiling() or isinstance(tensor, TRACED_TYPES) or tensor.is_meta


def needs_gradient(tensor: Tensor) -> bool:
    """`requires_grad` at any level of `torch.func`. A wrapper, such as `vmap`'s, hides that of its tensor."""
    while not tensor.requires_grad and is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor.requires_grad


def version_of(tensor: Tensor) -> int | None:
    """The tensor's count of in-place changes, which has no public name. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Leaves the caller's modes and transforms, so that tensors made inside can be cached for other calls.

    PyTorch has no public way to leave dispatch modes or `torch.func`.
    """
    with outside_dispatch_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.no_grad():
        yield


def run_through_wrapper(wrapper: Callable[..., Any], call: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Makes Dynamo trace `call` into a graph and run `wrapper(graph)`. No public name gives the graph."""
    return list(dynamo_bypassing_wrapper(wrapper, call))


def with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Lets `function` enter a `TorchFunctionMode` inside `run_through_wrapper`, where Dynamo would refuse."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def add_dq_write_order(block_mask: stock.BlockMask, order: bool) -> None:
    """Adds the order of PyTorch's deterministic backward. In public, only its `create_block_mask` does."""
    compute = getattr(stock, "_compute_dq_write_order_from_block_mask", None)
    if compute is None:
        raise NotImplementedError(f"compute_dq_write_order: PyTorch {torch.__version__} has no such order")
    block_mask.dq_write_order, block_mask.dq_write_order_full = compute(block_mask, dq_kv_order=order)
    block_mask.dq_kv_order_spt = order
