"""One call on one device: a primitive that becomes a custom call to python/xla/handler.cpp."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from regard._abi import native_file
from regard._call import Call
from regard._copies import choose_copies
from regard._tensors import GRADIENTS, Spec, lse_axes
from regard.jax._operation import Arrays, Operation, Shaped

_TARGET = "regard"
# By JAX's name for a platform, XLA's and Regard's.
_PLATFORMS = {"cpu": ("cpu", "cpu"), "cuda": ("CUDA", "cuda"), "rocm": ("ROCM", "hip")}

_handler = ctypes.CDLL(str(native_file("lib/libregard_xla.so"))).regard_xla_handler
_primitive = Primitive(_TARGET)
_primitive.multiple_results = True


def launch(operation: Operation, arrays: Arrays) -> Arrays:
    results = _primitive.bind(*arrays.values(), operation=operation, names=tuple(arrays))
    return dict(zip(operation.results, results, strict=True))


def prepare(platform: str, operation: Operation, arrays: Shaped) -> tuple[Call, dict[str, Spec]]:
    """The call on a platform's first device, and the inputs to copy for it."""
    kind = _PLATFORMS[platform][1]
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
    """Its name in `_PLATFORMS`. JAX's devices call both kinds of GPU "gpu"."""
    if device.platform == "gpu":
        return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    if device.platform not in _PLATFORMS:
        raise ValueError(f"q is on {device}; Regard runs on {', '.join(_PLATFORMS)} devices")
    return str(device.platform)


def _custom_call(
    platform: str, *values: Array, operation: Operation, names: Sequence[str]
) -> Sequence[Array]:
    arrays = dict(zip(names, values, strict=True))
    call, copies = prepare(platform, operation, arrays)
    for name, spec in copies.items():
        padding = spec.strides[-2] - spec.shape[-1]
        arrays[name] = jnp.pad(arrays[name], [*[(0, 0)] * (len(spec.shape) - 1), (0, padding)])
    workspace_bytes = call.plan().workspace_bytes
    frame, slots = call.template(workspace_bytes)
    types = _result_types(*map(jax.typeof, values), operation=operation, names=names)
    # As a result, the workspace is part of XLA's memory plan, and the call can be captured in a graph.
    workspace = jax.ShapeDtypeStruct((workspace_bytes,), jnp.uint8)
    return jax.ffi.ffi_call(_TARGET, [*types, workspace])(
        *arrays.values(),
        frame=np.frombuffer(frame, np.int64),
        slots=np.array(slots, np.int64),
        backend=operation.options.backend or "",
    )[:-1]


def _result_types(*types: Any, operation: Operation, names: Sequence[str]) -> list[Any]:
    """They carry sharding too: a gradient has its input's, and the outputs follow q."""
    inputs = dict(zip(names, types, strict=True))
    q, layout = inputs["q"], operation.options.layout
    placement = dict(zip(layout, q.sharding.spec, strict=False))

    def result_type(name: str, spec: Spec) -> Any:
        if name in GRADIENTS:
            return inputs[GRADIENTS[name]].update(weak_type=False)
        axes = layout[:-1] if name == "out" else lse_axes(layout)
        sharding = q.sharding.update(spec=PartitionSpec(*map(placement.get, axes)))
        return q.update(shape=spec.shape, dtype=jnp.dtype(spec.dtype), weak_type=False, sharding=sharding)

    return [result_type(name, spec) for name, spec in operation.specs(inputs)[1].items()]


def _run_eagerly(*values: Array, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_primitive.bind, **parameters))(*values)


def _register() -> None:
    _primitive.def_abstract_eval(_result_types)
    _primitive.def_impl(_run_eagerly)
    for platform, (xla_platform, _) in _PLATFORMS.items():
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform=xla_platform)
        mlir.register_lowering(_primitive, mlir.lower_fun(partial(_custom_call, platform)), platform=platform)


_register()
