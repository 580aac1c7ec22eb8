"""Small helpers that many tests share."""

import ml_dtypes
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import regard

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def qkv(
    device, dtype=torch.float32, *, batch=2, queries=19, keys=None, heads=4, kv_heads=None, dim=16, grad=False
):
    """In the layout bshd."""
    kv = (batch, queries if keys is None else keys, kv_heads or heads, dim)
    shapes = ((batch, queries, heads, dim), kv, kv)
    return tuple(torch.randn(shape, dtype=dtype, device=device, requires_grad=grad) for shape in shapes)


def revealing_inputs(device, dtype, tokens):
    """Zeros for q and k, and the identity for v. With them, out is dropout's mask, scaled."""
    identity = torch.eye(tokens, dtype=dtype, device=device)[None, :, None].repeat(2, 1, 3, 1)
    return torch.zeros_like(identity), identity


def assert_same(actual, expected, equal_nan=False):
    """Bit for bit."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=equal_nan)


def fixed_dout(out):
    return torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(out.dtype)


def with_gradients(function, *inputs):
    """The function's result, and its gradients for a fixed dout."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, fixed_dout(out))


class Recorder(TorchDispatchMode):
    """Keeps the named arguments and the results of Regard's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if operator.namespace == "regard":
            names = (argument.name for argument in operator._schema.arguments)
            self.calls.append((dict(zip(names, args, strict=False)), results))  # defaults are left out
        return results


def to_numpy(tensor):
    """With the same strides."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def from_numpy(array):
    """A copy, of anything that NumPy can read."""
    array = np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def lazily_negated(tensor):
    """The same values, kept as their opposites and a bit."""
    return torch.complex(tensor, -tensor).conj().imag


def refusal_of(function, *arguments, **keywords):
    """Why the named back end would not run the call, or None once it has."""
    try:
        function(*arguments, **keywords)
    except regard.Unsupported as refusal:
        return str(refusal)
    return None
