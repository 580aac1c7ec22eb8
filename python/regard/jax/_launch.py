"""One call on one device: a custom call to python/xla/handler.cpp."""

import ctypes
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regard._abi import native_file
from regard._call import Call
from regard._copies import choose_copies
from regard._tensors import Spec
from regard.jax._operation import Arrays, Operation, Shaped

TARGET = "regard"
"""The custom call of an exported program, which a later release may run."""
CAPTURABLE_TARGET = "regard_capturable"
"""The custom call of a program that this release runs."""

PLATFORMS = {"cpu": ("cpu", "cpu"), "cuda": ("CUDA", "cuda"), "rocm": ("ROCM", "hip")}
"""By JAX's name for a platform, XLA's and Regard's."""


def launch(target: str, platform: str, operation: Operation, arrays: Arrays) -> Arrays:
    call, copies = prepare(platform, operation, arrays)
    types = operation.result_types(arrays)
    for name, spec in copies.items():
        padding = spec.strides[-2] - spec.shape[-1]
        arrays = arrays | {name: jnp.pad(arrays[name], [*[(0, 0)] * (len(spec.shape) - 1), (0, padding)])}
    workspace_bytes = call.plan().workspace_bytes
    frame, slots = call.template(workspace_bytes)
    # As a result, the workspace is part of XLA's memory plan, and the call can be captured in a graph.
    workspace = jax.ShapeDtypeStruct((workspace_bytes,), jnp.uint8)
    *results, _ = jax.ffi.ffi_call(target, [*types, workspace])(
        *arrays.values(),
        frame=np.frombuffer(frame, np.int64),
        slots=np.array(slots, np.int64),
        backend=operation.options.backend or "",
    )
    return dict(zip(operation.results, results, strict=True))


def prepare(platform: str, operation: Operation, arrays: Shaped) -> tuple[Call, dict[str, Spec]]:
    """The call on a platform's first device, and the inputs to copy for it."""
    kind = PLATFORMS[platform][1]
    device = (kind, _first_device(platform))
    inputs, results = operation.specs(arrays)
    # XLA's buffers are dense and aligned, so only a bias gains by a copy, which pads its rows.
    copies = choose_copies(device, operation.options, inputs, results)
    copies = {name: spec for name, spec in copies.items() if name == "bias" and len(spec.shape) > 1}
    return Call(device, operation.options, inputs | copies | results), copies


def _first_device(platform: str) -> int:
    try:
        return 0 if platform == "cpu" else int(jax.local_devices(backend=platform)[0].local_hardware_id)
    except RuntimeError:  # an export for a platform that JAX lacks here, which the library then reports
        return 0


def platform_of(device: Any) -> str:
    """Its name in `PLATFORMS`. JAX's devices call both kinds of GPU "gpu"."""
    if device.platform == "gpu":
        return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    if device.platform not in PLATFORMS:
        raise ValueError(f"q is on {device}; Regard runs on {', '.join(PLATFORMS)} devices")
    return str(device.platform)


def _register() -> None:
    handler = ctypes.CDLL(str(native_file("lib/libregard_xla.so"))).regard_xla_handler
    for xla_platform, _ in PLATFORMS.values():
        for target in (TARGET, CAPTURABLE_TARGET):
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform=xla_platform)


_register()
