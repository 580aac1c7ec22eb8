"""PyTorch's private names, each with the reason for it."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, TypeVar

import torch
import torch.compiler.config
from torch import DispatchKeySet, Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend
from torch.utils._contextlib import context_decorator
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])


# What every call needs.

# The public `record_function` costs microseconds even while no profiler runs.
profiled = torch._C._profiler._RecordFunctionFast
# The public `is_autocast_enabled` needs a device type, and raises for some, such as "meta".
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# Sparse tensors have no storage, nor have the wrappers that outlive `torch.func` or `is_grads_batched` makes.
_has_storage = torch._C._has_storage
# The older `vmap`, behind `torch.autograd.functional`'s `vectorize`, has no public test for its tensors.
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
# `torch.cuda.current_device` calls this after two Python calls of its own. A CPU-only build lacks it.
_current_gpu = getattr(torch._C, "_cuda_getDevice", int)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def needs_dispatcher(tensors: Iterable[Any]) -> bool:
    """Whether a compiler, tracer, mode or transform is active, or a tensor is more than plain memory.

    The dispatcher would double a small call's host time, and no public name tells when it can be skipped.
    """
    if is_compiling() or _len_torch_dispatch_stack() or _is_tracing() or is_transformed():
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_neg() or tensor._is_zerotensor() or tensor.is_meta:
            return True
        if not _has_storage(tensor):
            return True
    return False


def allocator_for(q: Tensor) -> Any:
    """`empty_strided(shape, strides, dtype)` on q's device. Inductor's takes a third of the public time."""
    if q.is_cuda and q.get_device() == _current_gpu():
        return _empty_strided_cuda
    if q.is_cpu:
        return _empty_strided_cpu
    return lambda shape, strides, dtype: q.new_empty_strided(shape, strides, dtype=dtype)


class Derivative(torch.autograd.function._SingleLevelFunction):
    """An `autograd.Function` that `torch.func` does not intercept, like the node of a built-in operator."""

    apply: ClassVar[Callable[..., tuple[Tensor, ...]]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @classmethod
    def bind_backward(cls) -> None:
        """Binds `backward` once. Otherwise autograd looks it up in Python on every call."""
        cls._backward_cls.apply = cls.backward  # type: ignore[attr-defined]


def tangent_of(tensor: Tensor) -> Tensor | None:
    is_dual = forward_ad._current_level >= 0 and tensor.is_floating_point()
    return forward_ad.unpack_dual(tensor).tangent if is_dual else None


def primal_of(tensor: Tensor) -> Tensor:
    """The tensor without its innermost tangent. The level is given, since a compiled graph sets none."""
    return forward_ad.unpack_dual(tensor, level=0).primal if tensor.is_floating_point() else tensor


# Autograd turns forward mode off around a `jvp`, for every level of `torch.func`.
with_outer_forward_mode = partial(forward_ad._set_fwd_grad_enabled, True)


# Under this guard, an operator skips the autograd kernel of the innermost transform.
below_autograd = torch._C._AutoDispatchBelowAutograd


def register_derivative(library: torch.library.Library, name: str, attach: Callable[..., Any]) -> None:
    """Registers an operator's autograd kernel, `attach(compute, arguments)`.

    `compute()` runs the operator below autograd, and `attach` applies a `Derivative` to its results.

    The public `register_autograd` fails under `torch.func`, and gives a tangent of 0 in forward mode.
    """
    operator = getattr(getattr(torch.ops, library.ns), name).default

    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        def compute() -> Any:
            with below_autograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        with enable_single_level_autograd_function():
            return attach(compute, arguments)

    library.impl(name, kernel, "Autograd", with_keyset=True)


# What `patch` needs to stand in for PyTorch's attention unnoticed. None of it has a public name.

MATH, EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_DEVICE_KEYS = ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",)
DENSE_AND_NESTED_KEYS = (*_DEVICE_KEYS, *(f"NestedTensor{key}" for key in _DEVICE_KEYS))

unfused_attention = torch._scaled_dot_product_attention_math
next_node_number = torch._C._autograd._get_sequence_nr
outside_dispatch_modes = _disable_current_modes
# How `torch.no_grad` decorates: around each call of a function, and around each step of a generator.
decorate_with = context_decorator


def _kernel(operator: str, key: str) -> Callable[..., Any]:
    """The operator's present kernel, which stays alive when another replaces it."""
    runtime_key = "Undefined" if key == "CompositeImplicitAutograd" else key
    kernel = torch.library.get_kernel(f"aten::{operator}", runtime_key)
    return partial(kernel.call_boxed, torch.DispatchKeySet(torch.DispatchKey.Undefined))


_CHOOSERS = {key == "CPU": _kernel("_fused_sdp_choice", key) for key in _DEVICE_KEYS}


def stock_backend(is_cpu: bool, *arguments: Any, **keywords: Any) -> int:
    """The `SDPBackend` that PyTorch would run.

    This calls the chooser's kernel directly, since through the dispatcher it answers MATH for fake tensors.
    """
    backend: int = _CHOOSERS[is_cpu](*arguments, **keywords)
    return backend


class Overrides:
    """Replacements for `aten` operators' kernels, each given with its dispatch keys.

    A replacement's first argument is the kernel that it replaces.
    """

    def __init__(self, **kernels: tuple[Callable[..., Any], Sequence[str]]) -> None:
        self._kernels = [(name, kernel, key) for name, (kernel, keys) in kernels.items() for key in keys]
        self._library: torch.library.Library | None = None
        # Another thread may have looked a kernel up, and still be waiting for the GIL, when it is removed.
        self._alive: deque[Callable[..., Any]] = deque(maxlen=4096)

    def install(self) -> None:
        if self._library is not None:
            return
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
            for name, kernel, key in self._kernels:
                self._library.impl(name, partial(kernel, _kernel(name, key)), key, allow_override=True)
                self._alive.append(_kernel(name, key))

    def remove(self) -> None:
        if self._library is not None:
            self._library._destroy()
        self._library = None


def hidden_from_dynamo(function: Function) -> Function:
    """`torch.compiler.disable`, without the seconds that it takes to import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


_CACHE_TAG = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
_UNFORCED = _CACHE_TAG.env_value_force
_added_tag = ""


def tag_compiler_caches(tag: str | None) -> None:
    """Sets a suffix of `torch.compiler.config.cache_key_tag` in all threads, unlike an assignment."""
    global _added_tag
    users_tag = torch.compiler.config.cache_key_tag.removesuffix(_added_tag)
    _CACHE_TAG.env_value_force = _UNFORCED if tag is None else users_tag + tag
    _added_tag = tag or ""


def running_node_number() -> int | None:
    """The sequence number of the autograd node being run, or None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def may_be_recomputed() -> bool:
    """Whether activation checkpointing may repeat the running code during backward.

    Non-reentrant checkpointing runs under saved-tensor hooks, and reentrant inside an `autograd.Function`.
    """
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


TRACED_TYPES = (FakeTensor, FunctionalTensor)
"""The compilers' stand-ins for plain tensors."""

# The only check of a tensor's value that a compiled graph can hold, with a message and with no wait.
assert_async = torch._assert_async


ONNX_DECOMPOSITIONS = "torch.onnx._internal.exporter._decomp"


def register_for_onnx(operator: Any, decomposition: Callable[..., Any]) -> None:
    """Adds a decomposition for the ONNX exporter alone, which has no public registry.

    In PyTorch's common table of decompositions, Inductor would find it too, and raise.
    """
    exporter: Any = import_module(ONNX_DECOMPOSITIONS)
    create = exporter.create_onnx_friendly_decomposition_table
    exporter.create_onnx_friendly_decomposition_table = lambda ops: create(ops) | {operator: decomposition}


def jagged_axis(tensor: Any) -> int:
    """A nested tensor's jagged axis. The public shape marks it only by a private kind of integer."""
    axis: int = tensor._ragged_idx
    return axis


def known_seqlens(tensor: Any) -> tuple[int | None, int | None]:
    """A jagged tensor's shortest and longest length, where it has them without waiting for the device."""
    return tensor._maybe_min_seqlen, tensor._maybe_max_seqlen
