"""Why a call stays with PyTorch. Invalid calls stay too, so that they get PyTorch's own errors."""

from functools import cache
from itertools import zip_longest

import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled

from regard._arguments import WIDEST_V
from regard.torch import _private
from regard.torch._attention import explain
from regard.torch._patch._serving import Call

Shape = tuple[int, ...]

_LARGEST = torch.finfo(torch.float32).max
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (Tensor, torch.nn.Parameter)


def why_not(call: Call) -> str | None:
    """The reason for leaving the call to PyTorch, or None if Regard can take it."""
    if not flash_sdp_enabled():
        return "sdpa_kernel leaves out FLASH_ATTENTION"
    if _private.is_transformed():
        return "torch.func or forward-mode differentiation"
    if torch.compiler.is_exporting():
        return "torch.export"
    if not 0 <= call.dropout_p < 1 or not abs(call.scale or 0) <= _LARGEST:
        return "a dropout_p outside [0, 1), or a scale that float32 cannot hold"
    return _by_tensors(call) or _by_shapes(call)


def why_not_unfused(call: Call) -> str | None:
    """More reasons, where PyTorch would take its unfused path."""
    if call.is_causal and call.attn_mask is not None:
        return "is_causal together with attn_mask"
    if call.dropout_p and call.needs_gradient() and not _is_usual(call):
        return "training with dropout, on tensors that broadcast or have other than four axes"
    return None


def _by_tensors(call: Call) -> str | None:
    q, k, v, mask = call[:4]
    device, dtype = q.device, q.dtype
    for tensor in call.tensors():
        if tensor.is_nested:
            return "a nested tensor"
        if type(tensor) not in _PLAIN and (reason := _by_subclass(tensor)):
            return reason
        if tensor.layout is not torch.strided:
            return f"a tensor of layout {tensor.layout}"
        if tensor.device != device:
            return "tensors on different devices"
    if k.dtype != dtype or v.dtype != dtype:
        return "tensors of different types"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        return f"an attn_mask of type {mask.dtype}"
    return _by_device(device, dtype)


def _by_subclass(tensor: Tensor) -> str | None:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols  # slow to import

    if type(tensor) not in _private.TRACED_TYPES:
        return f"a {type(tensor).__name__}"
    return "a size that depends on data" if has_free_unbacked_symbols(tensor) else None


@cache
def _by_device(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in _FLOATS:
        return f"tensors of type {dtype}"
    if device.type == "cpu" or (device.type == "cuda" and device.index < torch.cuda.device_count()):
        with _private.outside_dispatch_modes():
            sample = torch.empty(1, 16, 1, 64, dtype=dtype, device=device)
            if explain(sample, sample, sample).backend:
                return None
    return f"no back end for {dtype} on {device}"


def _by_shapes(call: Call) -> str | None:
    q, k, v = call.query.shape, call.key.shape, call.value.shape
    if 0 in q or 0 in k or 0 in v:
        return "an empty tensor"
    leading = q[:2] if _is_usual(call) else _leading_axes_of_scores(q, k, v, call.enable_gqa)
    if leading is None or q[-1] != k[-1] or k[-2] != v[-2]:
        return "shapes that do not fit together"
    if q[-1] > WIDEST_V or v[-1] > WIDEST_V:
        return f"a head dim above {WIDEST_V}"
    if call.attn_mask is not None:
        scores, mask = (*leading, q[-2], k[-2]), call.attn_mask.shape
        if len(mask) < 2 or _broadcast(scores, mask) != scores:
            return "an attn_mask that does not fit the scores"
    return None


def _is_usual(call: Call) -> bool:
    """Whether q, k and v have four axes, none of which broadcasts."""
    q, k, v = call.query.shape, call.key.shape, call.value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] % k[1] == 0 if call.enable_gqa else q[1] == k[1]


def _leading_axes_of_scores(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> Shape | None:
    if min(len(q), len(k), len(v)) < (3 if enable_gqa else 2):
        return None
    q, k, v = q[:-2], k[:-2], v[:-2]
    if enable_gqa:
        if q[-1] % k[-1] or q[-1] % v[-1]:
            return None
        k, v = (*k[:-1], q[-1]), (*v[:-1], q[-1])
    leading = _broadcast(q, k)
    return None if leading is None or _broadcast(leading, v) is None else leading


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    sizes = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if a != b and a != 1 and b != 1:
            return None
        sizes.append(b if a == 1 else a)
    return tuple(reversed(sizes))
