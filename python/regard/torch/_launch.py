"""Runs the library on PyTorch's tensors, below autograd.

All that follows from shapes, strides and options is worked out once and cached. What is left for each call
is to allocate the results and to hand over addresses.
"""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from regard._abi import Unsupported
from regard._call import Call
from regard._copies import choose_copies
from regard._options import Options
from regard._reports import Explanation
from regard._tensors import ALIGNMENT, Spec, require_one_device, result_spec

Tensors = Mapping[str, Tensor]
_Signature = tuple[tuple[str, torch.device, torch.dtype, torch.Size, tuple[int, ...], int], ...]


def launch(options: Options, tensors: Tensors, results: tuple[str, ...]) -> list[Tensor]:
    """Computes the named results: backward where `tensors` has `dout`, and otherwise forward."""
    signature, addresses = _read(tensors)
    try:
        return _cached_launcher(options, signature, results).run(tensors, addresses)
    except (TypeError, ValueError, Unsupported):
        # Either the call is bad, which the second try reports, or the environment has changed what runs it.
        _cached_launcher.cache_clear()
    return _Launcher(options, signature, results).run(tensors, addresses)


def explain_launch(options: Options, tensors: Tensors, results: tuple[str, ...]) -> Explanation:
    preparation = _Preparation(options, _read(tensors)[0], results)
    return dataclasses.replace(preparation.call.explain(), copies=tuple(preparation.copies))


def spec_of(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], misalignment: int = 0) -> Spec:
    return Spec(str(dtype).removeprefix("torch."), tuple(shape), strides, misalignment)


def allocate(spec: Spec, device: torch.device) -> Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype), device=device)


def _read(tensors: Tensors) -> tuple[_Signature, list[int]]:
    """What a plan needs to know of the tensors, and their addresses."""
    parts, addresses = [], []
    for name, t in tensors.items():
        try:
            address = t.data_ptr()
            parts.append((name, t.device, t.dtype, t.shape, t.stride(), address % ALIGNMENT))
        except RuntimeError as error:
            raise TypeError(
                f"{name} must be a dense tensor with storage, not a sparse or nested one"
            ) from error
        addresses.append(address)
    return tuple(parts), addresses


class _Preparation:
    def __init__(self, options: Options, signature: _Signature, results: tuple[str, ...]) -> None:
        inputs = {name: spec_of(*description) for name, _, *description in signature}  # type: ignore[arg-type]
        self.results = {name: result_spec(name, options.layout, inputs) for name in results}
        devices = {name: device for name, device, *_ in signature}
        require_one_device(devices)
        self.device = devices["q"]
        device = _library_device(self.device)
        self.copies = choose_copies(device, options, inputs, self.results)
        self.call = Call(device, options, inputs | self.copies | self.results)


class _Launcher(_Preparation):
    def __init__(self, options: Options, signature: _Signature, results: tuple[str, ...]) -> None:
        super().__init__(options, signature, results)
        self._workspace_bytes: int = self.call.plan().workspace_bytes
        self._allocations = [(s.shape, s.strides, getattr(torch, s.dtype)) for s in self.results.values()]
        self._gpu = None if self.device.type == "cpu" else self.device.index

    def run(self, tensors: Tensors, addresses: list[int]) -> list[Tensor]:
        device, workspace_bytes = self.device, self._workspace_bytes
        if self.copies:
            tensors = {**tensors, **{name: _copy(tensors[name], spec) for name, spec in self.copies.items()}}
            addresses = [tensor.data_ptr() for tensor in tensors.values()]
        results, addresses = [], addresses[:]  # `launch` may try again with its list
        for shape, strides, dtype in self._allocations:
            result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            results.append(result)
            addresses.append(result.data_ptr())
        workspace = (
            torch.empty(workspace_bytes, dtype=torch.uint8, device=device) if workspace_bytes else None
        )
        self.call.run(
            addresses,
            0 if workspace is None else workspace.data_ptr(),
            workspace_bytes,
            0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu),
            torch.get_num_threads() if self._gpu is None else 0,
        )
        return results


_cached_launcher = lru_cache(maxsize=1024)(_Launcher)


def _copy(tensor: Tensor, spec: Spec) -> Tensor:
    copy = allocate(spec, tensor.device)
    stored = tuple(slice(None if stride else 1) for stride in spec.strides)
    copy[stored].copy_(tensor.detach()[stored])
    return copy


def _library_device(device: torch.device) -> tuple[str, int]:
    if device.type == "cpu":
        return "cpu", 0
    if device.type != "cuda":
        raise ValueError(f"q is on {device}; Regard runs on cpu and cuda devices")
    return "hip" if torch.version.hip else "cuda", device.index
