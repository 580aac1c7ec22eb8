"""Forward and backward as `torch.library` operators, for compilers, transforms and dispatch modes.

Both take their tensors and then their options as flat arguments. Plain eager calls go around them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regard._options import Options
from regard._tensors import GRADIENTS, INPUTS, result_spec
from regard.torch._launch import Tensors, allocate, launch, spec_of
from regard.torch._vmap import map_over

OUTPUTS = ("out", "lse", "stats")
BACKWARD_INPUTS = (*INPUTS, "out", "stats", "dout", "dlse")

_OPTIONS_SCHEMA = (
    "str layout, float? scale, bool causal, SymInt? window_left, SymInt? window_right, str? align, "
    "float? softcap, float dropout_p, SymInt? max_seqlen_q, SymInt? max_seqlen_kv, bool deterministic, "
    "str? backend, SymInt? shift, SymInt[] dropout_origin"
)


def flatten(names: Sequence[str], options: Options, tensors: Tensors) -> tuple[Any, ...]:
    return (*[tensors.get(name) for name in names], *options)


def unflatten(names: Sequence[str], arguments: Sequence[Any]) -> tuple[Options, dict[str, Any]]:
    options = Options(*arguments[len(names) :])
    tensors = {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}
    return options._replace(dropout_origin=tuple(options.dropout_origin)), tensors  # type: ignore[arg-type]


def forward(options: Options, tensors: Tensors, results: tuple[str, ...] = OUTPUTS) -> Sequence[Tensor]:
    """Like `launch`. The operator always gives all three outputs."""
    outputs: Sequence[Tensor] = torch.ops.regard.forward(*flatten(INPUTS, options, tensors))
    return [outputs[OUTPUTS.index(name)] for name in results]


def backward(options: Options, tensors: Tensors, results: tuple[str, ...]) -> Sequence[Tensor]:
    """Like `launch`. `results` is in the order of `GRADIENTS`."""
    wanted = [name in results for name in GRADIENTS]
    gradients: Sequence[Tensor] = torch.ops.regard.backward(
        *flatten(BACKWARD_INPUTS, options, tensors), wanted
    )
    return gradients


def _parse_forward(arguments: Sequence[Any]) -> tuple[Options, dict[str, Any], tuple[str, ...]]:
    return *unflatten(INPUTS, arguments), OUTPUTS


def _parse_backward(arguments: Sequence[Any]) -> tuple[Options, dict[str, Any], tuple[str, ...]]:
    results = tuple(name for name, wanted in zip(GRADIENTS, arguments[-1], strict=True) if wanted)
    return *unflatten(BACKWARD_INPUTS, arguments[:-1]), results


def _allocate_results(options: Options, tensors: Tensors, results: tuple[str, ...]) -> list[Tensor]:
    inputs = {name: spec_of(t.dtype, t.shape, t.stride()) for name, t in tensors.items()}
    return [allocate(result_spec(name, options.layout, inputs), tensors["q"].device) for name in results]


def _define(name: str, inputs: Sequence[str], ending: str, parse: Any, function: Any) -> None:
    operator = f"regard::{name}"
    returned = tuple if name == "forward" else list

    def batched(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        mapped = {name: dim for name, dim in zip(inputs, dims, strict=False) if dim is not None}
        results = map_over(function, info.batch_size, mapped, *parse(arguments))
        return returned(results), returned([0] * len(results))

    def compute(kernel: Any, *arguments: Any) -> Any:
        return returned(kernel(*parse(arguments)))

    tensors = ", ".join(f"Tensor? {name}" for name in inputs)
    # The results' strides follow the inputs', so a compiler must not change those.
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    torch.library.define(operator, f"({tensors}, {_OPTIONS_SCHEMA}{ending}", tags=tags)
    torch.library.impl(operator, ("cpu", "cuda"), partial(compute, launch))
    torch.library.register_fake(operator, partial(compute, _allocate_results))
    torch.library.register_vmap(operator, batched)


_define("forward", INPUTS, ") -> (Tensor, Tensor, Tensor)", _parse_forward, forward)
_define("backward", BACKWARD_INPUTS, ", bool[] wanted) -> Tensor[]", _parse_backward, backward)
