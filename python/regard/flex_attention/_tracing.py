"""Traces a user's function. This happens in every call, so that the present values of its closure count.

Under `torch.compile` it takes two steps. Dynamo first follows the function on tensors, as it does for
PyTorch's FlexAttention, and so guards all that it captures. `_OnSymbols` then runs Dynamo's graph on symbols,
and puts the trace into the arguments of Regard's operator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.overrides import TorchFunctionMode

from regard.flex_attention._private import run_through_wrapper, with_side_effects
from regard.flex_attention._symbols import INDICES, Recorder, Symbol, Trace, index, spelled_out

_PENDING = "pending"  # the text of a placeholder trace, whose one tensor `_OnSymbols` turns into the real one


def trace_score(score_mod: Callable[..., Any], device: torch.device) -> Trace:
    return _trace(score_mod, True, device)


def trace_mask(mask_mod: Callable[..., Any], device: torch.device) -> Trace:
    return _trace(mask_mod, False, device)


def with_tracing(call: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Runs `call`, which traces functions and passes the traces to an operator.

    A trace's text, integers and reals must be consecutive arguments of the operator, and its tensors the end
    of a list. `_with_traces` relies on that.
    """
    return run_through_wrapper(_on_symbols, call) if torch.compiler.is_dynamo_compiling() else call()


def _trace(function: Callable[..., Any], with_score: bool, device: torch.device) -> Trace:
    if not torch.compiler.is_dynamo_compiling():
        recorder = Recorder(with_score, device)
        return recorder.finish(function(*recorder.begin()))
    arguments = torch.ops.regard.flex_arguments(with_score, device)
    result = with_side_effects(_call_on_tensors, function, arguments)
    result = result if isinstance(result, Tensor) else torch.full((), result, device=device)
    return Trace(_PENDING, [], [], [torch.ops.regard.flex_result(arguments[0], result)])


def _call_on_tensors(function: Callable[..., Any], arguments: list[Tensor]) -> Any:
    with _IndexingByTensors():
        return function(*arguments)


class _IndexingByTensors(TorchFunctionMode):
    """Keeps `table[i]` a tensor operation when `i` has no axes. PyTorch would read `i` as a Python number."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.__getitem__:
            tensor, parts = arguments[0], arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            ranks = [part.dim() for part in parts if isinstance(part, Tensor)]
            if ranks and max(ranks) == 0:
                parts = tuple(spelled_out(parts, tensor.dim()))
                if not all(isinstance(part, Tensor) for part in parts):
                    tensor = tensor[
                        tuple(slice(None) if isinstance(part, Tensor) else part for part in parts)
                    ]
                axes = [part for part in parts if not isinstance(part, (int, torch.SymInt))]
                return torch.ops.aten.index.Tensor(
                    tensor, [p if isinstance(p, Tensor) else None for p in axes]
                )
        return function(*arguments, **keywords or {})


def _on_symbols(call: Callable[..., Any]) -> Callable[..., Any]:
    """Makes Dynamo's graph run on symbols. After a graph break, `call` is the plain Python function."""
    return _OnSymbols(call).run if isinstance(call, GraphModule) else call


class _OnSymbols(Interpreter):
    """Runs a graph with symbols in place of the results of `flex_arguments`."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if target is torch.ops.regard.flex_arguments:
            return Recorder(*args).begin()
        if target is torch.ops.regard.flex_result:
            return args[0].recorder.finish(args[1])
        if target is torch.ops.aten.index.Tensor and any(isinstance(x, Symbol) for x in (args[0], *args[1])):
            return index(args[0], tuple(slice(None) if part is None else part for part in args[1]))
        return target(*_with_traces(list(args)), **kwargs)


def _with_traces(arguments: list[Any]) -> list[Any]:
    """Replaces each pending trace among an operator's arguments by the finished trace."""
    traces = []
    for n, argument in enumerate(arguments):
        if isinstance(argument, list) and argument and isinstance(trace := argument[-1], Trace):
            traces.append(trace)
            arguments[n] = [*argument[:-1], *trace.tensors]
    for trace in traces:
        n = next(
            n for n, argument in enumerate(arguments) if isinstance(argument, str) and argument == _PENDING
        )
        arguments[n : n + 3] = trace.text, trace.integers, trace.reals
    return arguments


def _arguments(with_score: bool, device: torch.device) -> list[Tensor]:
    types = [torch.float32] * with_score + [torch.int32] * len(INDICES)
    return [torch.zeros((), dtype=dtype, device=device) for dtype in types]


def _result(argument: Tensor, result: Tensor) -> Tensor:
    return result.clone()


# These operators only mark where a user's function begins and ends in Dynamo's graph.
torch.library.custom_op("regard::flex_arguments", _arguments, mutates_args=()).register_fake(_arguments)
torch.library.custom_op("regard::flex_result", _result, mutates_args=()).register_fake(_result)
