"""Routing PyTorch's own attention to Regard."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from regard.torch._sdpa import scaled_dot_product_attention


@contextmanager
def patch() -> Iterator[None]:
    """Makes `torch.nn.functional.scaled_dot_product_attention` Regard's, in all threads, until it ends.

    PyTorch's attention modules then run on Regard, unless they are asked for their weights. Code that took
    the function by `from ... import` beforehand keeps PyTorch's.
    """
    stock, fast_path = F.scaled_dot_product_attention, torch.backends.mha.get_fastpath_enabled()
    F.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]
    torch.backends.mha.set_fastpath_enabled(False)  # in inference, it would go around the function
    try:
        yield
    finally:
        F.scaled_dot_product_attention = stock
        torch.backends.mha.set_fastpath_enabled(fast_path)
