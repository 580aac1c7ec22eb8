"""Calls with `out=` or `work_list=`, which serving engines make. Neither allows a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._arguments import Options, results_for
from regard.torch._autograd import attend, needs_backward, with_determinism
from regard.torch._launch import Tensors, launch, shares_storage
from regard.torch._private import needs_dispatcher
from regard.torch._refusals import require_dense_beside


class WorkList:
    """Lets the layers of one serving step share how a GPU divides their work. Make a new one for each step.

    The first call of each kind makes the list, and later ones reuse it. A call whose `cu_seqlens_q` holds
    other values than the first's is bad input. For a graph, create it inside the capture.
    """

    def __init__(self) -> None:
        # A list that is made during graph capture is only written at replay, so eager calls keep their own.
        self._by_capturing: dict[bool, dict[Any, Any]] = {False: {}, True: {}}


def infer(
    options: Options, tensors: Tensors, return_lse: bool, return_max_scores: bool, work_list: WorkList | None
) -> Sequence[Tensor]:
    """Like `attend`, but it uses the work list, and writes the result to `tensors["out"]` if given."""
    check_inference(tensors, work_list)
    inputs = dict(tensors)
    out = inputs.pop("out", None)
    # The operators have no `out`, and a kernel must not write what it reads. Both cases go through a copy.
    if needs_dispatcher(tensors.values()) or (out is not None and shares_storage(out, inputs.values())):
        result, *others = attend(options, inputs, return_lse, return_max_scores)
        return result if out is None else _copy(result, out), *others

    kept = None
    if work_list is not None and inputs["q"].is_cuda:
        kept = work_list._by_capturing[torch.cuda.is_current_stream_capturing()]
    results = results_for(return_lse, return_max_scores)
    if out is None:
        return launch("forward", with_determinism(options), inputs, results, kept)
    torch.autograd.graph.increment_version(out)
    return out, *launch("forward", with_determinism(options), tensors, results[1:], kept)


def check_inference(tensors: Tensors, work_list: WorkList | None) -> None:
    """Checks a call that gives `out` or `work_list`."""
    if not isinstance(work_list, WorkList | None):
        raise TypeError(f"work_list has type {type(work_list).__name__}; it must be a regard.torch.WorkList")
    if needs_backward(tensors):
        given = "out" if "out" in tensors else "work_list"
        name = next(name for name, tensor in tensors.items() if tensor.requires_grad)
        raise ValueError(
            f"{given} is given, but {name} requires a gradient; leave it out, or use torch.no_grad()"
        )


def _copy(result: Tensor, out: Tensor) -> Tensor:
    require_dense_beside("q", {"q": result, "out": out})
    if out.dtype != result.dtype:
        raise TypeError(f"out is {out.dtype}, but must be {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {list(out.shape)}, but must be {list(result.shape)}")
    return out.copy_(result)
