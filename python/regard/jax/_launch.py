"""One call on one device: a custom call, in the form that python/xla/call.hpp describes."""

import ctypes
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regard import _native
from regard._arguments import read_by
from regard.jax._operation import Arrays, Operation, Shaped, specs

TARGET = "regard"
"""For exported programs. If a later release needs more workspace, its handler allocates that."""
CAPTURABLE_TARGET = "regard_capturable"
"""For a program that this release runs. XLA may put it in a command buffer."""

PLATFORMS = {"cpu": ("cpu", "cpu"), "cuda": ("CUDA", "cuda"), "rocm": ("ROCM", "hip")}
"""Maps JAX's name for a platform to XLA's name and Regard's."""


def launch(target: str, platform: str, operation: Operation, arrays: Arrays) -> Arrays:
    arrays = read_by(operation.kind, arrays)
    types = operation.result_types({name: jax.typeof(array) for name, array in arrays.items()})
    # As a result, the workspace is part of XLA's memory plan.
    workspace = jax.ShapeDtypeStruct((_workspace_bytes(platform, operation, arrays),), jnp.uint8)
    *results, _ = jax.ffi.ffi_call(target, [*types, workspace])(
        *arrays.values(),
        operation=operation.kind,
        device=PLATFORMS[platform][1],
        inputs=",".join(arrays),
        results=",".join(operation.results),
        **{
            name: value if isinstance(value, str) else np.array(value)[()]
            for name, value in operation.settings
        },
    )
    return dict(zip(operation.results, results, strict=True))


def _workspace_bytes(platform: str, operation: Operation, arrays: Shaped) -> int:
    tensors = specs(arrays, first_device(platform))
    return _native.plan(operation.kind, operation.options, tensors, operation.results)[-1]


def first_device(platform: str) -> tuple[str, int]:
    """The device for which a program's workspace is sized. The program runs on any device of that kind."""
    try:
        index = 0 if platform == "cpu" else int(jax.local_devices(backend=platform)[0].local_hardware_id)
    except RuntimeError:  # an export for a platform that JAX lacks here, which the library then reports
        index = 0
    return PLATFORMS[platform][1], index


def platform_of(device: Any) -> str:
    """The device's key in `PLATFORMS`. JAX's devices call both kinds of GPU "gpu"."""
    if device.platform == "gpu":
        return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    if device.platform not in PLATFORMS:
        raise ValueError(f"q is on {device}; Regard runs on {', '.join(PLATFORMS)} devices")
    return str(device.platform)


def _register() -> None:
    handlers = ctypes.CDLL(str(Path(_native.__file__).parent / "lib/libregard_xla.so"))
    exported, capturable = map(
        jax.ffi.pycapsule, (handlers.regard_xla_exported, handlers.regard_xla_capturable)
    )
    for platform, _ in PLATFORMS.values():
        jax.ffi.register_ffi_target(TARGET, exported, platform)
        jax.ffi.register_ffi_target(
            CAPTURABLE_TARGET, {"initialize": capturable, "execute": capturable}, platform
        )


_register()
