"""Refuses arguments that are not dense tensors on one device."""

import torch

from regard.torch._launch import Tensors


def not_a_tensor(name: str, value: object) -> TypeError:
    """The error to raise. Callers test the type themselves, which saves a call for each tensor."""
    return TypeError(f"{name} has type {type(value).__name__}; it must be a torch.Tensor")


def require_dense_beside(first: str, tensors: Tensors) -> None:
    """Raises unless all tensors are dense, and on the device of the one called `first`."""
    device = tensors[first].device
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor with storage, not a sparse or nested one")
        if tensor.device != device:
            raise ValueError(
                f"{name} is on {tensor.device} and {first} on {device}; all must be on one device"
            )
