"""First derivatives, and the choice between the direct path to the library and the operators."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from regard._arguments import (
    GRADIENT_OF,
    OUTPUT_TANGENTS,
    OUTPUTS,
    Options,
    environment_flag,
    forward_call,
    results_for,
)
from regard._native import quick_environment_flag
from regard.torch._higher_order import attach_tangents, saved_for_jvp, tangents_in, tangents_of_outputs
from regard.torch._launch import Names, Tensors, launch
from regard.torch._operators import LIBRARY, OPERATORS, Operator, dispatch
from regard.torch._private import (
    Derivative,
    below_autograd,
    is_legacy_batched,
    needs_dispatcher,
    register_derivative,
    tangent_of,
)


def attend(
    options: Options, tensors: Tensors, return_lse: bool, return_max_scores: bool = False
) -> Sequence[Tensor]:
    """Returns `out`, and then `lse` and `max_scores` if asked. `out` and `lse` are differentiable."""
    results = results_for(return_lse, return_max_scores)
    if needs_dispatcher(tensors.values()):
        return dispatch("forward", with_determinism(options, environment_flag), tensors, results)
    options = with_determinism(options)
    if not needs_backward(tensors):
        return launch("forward", options, tensors, results)
    computed = launch("forward", options, tensors, (*results, "stats"))
    if not return_max_scores:
        return RegardAttention.apply(*tensors.values(), (options, tensors, computed))
    *others, max_scores, stats = computed
    return *RegardAttention.apply(*tensors.values(), (options, tensors, (*others, stats))), max_scores


def with_determinism(options: Options, is_set: Callable[[str], bool] = quick_environment_flag) -> Options:
    """Resolves `deterministic=None`. Under Dynamo, `is_set` must be the traceable `environment_flag`."""
    if options.get("deterministic") is not None:
        return options
    default = torch.are_deterministic_algorithms_enabled() or is_set("REGARD_DETERMINISTIC")
    return {**options, "deterministic": default}


def needs_backward(tensors: Tensors) -> bool:
    if is_grad_enabled():
        for tensor in tensors.values():
            if tensor.requires_grad:
                return True
    return False


def gradients_of(names: Iterable[str]) -> Names:
    """The names of these inputs' gradients."""
    try:
        return tuple(map(GRADIENT_OF.__getitem__, names))
    except KeyError as error:
        raise NotImplementedError(f"attention has no gradient for {error.args[0]}; detach it") from None


def save(ctx: Any, inputs: Tensors, out: Tensor, stats: Tensor) -> None:
    ctx.names = (*inputs, "out", "stats")
    ctx.save_for_backward(*inputs.values(), out, stats)
    ctx.set_materialize_grads(False)


def backward_inputs(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Tensors:
    """What `save` kept, and the results' gradients."""
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    tensors["dout"] = torch.zeros_like(tensors["out"]) if dout is None else dout
    if dlse is not None:
        tensors["dlse"] = dlse
    return tensors


class RegardAttention(Derivative):
    """Attaches backward to results that are already computed.

    `apply` takes the input tensors, so that autograd sees them, and last a tuple (options, tensors, results).
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.options, tensors, results = arguments[-1]
        save(ctx, tensors, results[0], results[-1])
        return results[:-1]  # without `stats`

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
        needed, tensors = ctx.needs_input_grad, backward_inputs(ctx, dout, dlse)
        run = dispatch if is_grad_enabled() or needs_dispatcher(tensors.values()) else launch
        gradients = iter(run("backward", ctx.options, tensors, gradients_of(compress(ctx.names, needed))))
        return tuple([next(gradients) if wanted else None for wanted in needed])


class RegardOperator(RegardAttention):
    """The operators' node, which adds forward mode. Forward mode always goes through the dispatcher.

    The last tuple has a fourth item: tout and tlse if they were computed with the results, or else nothing.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        options, tensors, results, ctx.output_tangents = arguments[-1]
        ctx.save_for_forward(*tensors.values(), results[0], results[-1])
        return RegardAttention.forward(ctx, (options, tensors, results))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        output_tangents, ctx.output_tangents = ctx.output_tangents, ()
        with saved_for_jvp(ctx) as saved:
            tensors = saved | tangents_in(ctx.names, tangents)
            if output_tangents:
                return attach_tangents(ctx.options, tensors, output_tangents)
            return tuple(tangents_of_outputs(ctx.options, tensors).values())


def _attach(operator: Operator, compute: Callable[[], Any], arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The autograd kernel of the operators that compute forward."""
    options, tensors, names = operator.unflatten(arguments)
    inputs = forward_call(tensors)
    tangents = tangents_in(inputs, list(map(tangent_of, inputs.values()))) if names == OUTPUTS else {}
    # One pass makes the results and their tangents. But the older `vmap` would batch the results too.
    if tangents and not any(map(is_legacy_batched, tangents.values())):
        with below_autograd():
            out, lse, stats, *output_tangents = dispatch(
                "tangent", options, inputs | tangents, names + OUTPUT_TANGENTS
            )
        others: Sequence[Tensor] = ()
    else:
        (out, lse, stats, *others), output_tangents = compute(), []
    out, lse = RegardOperator.apply(*inputs.values(), (options, inputs, (out, lse, stats), output_tangents))
    if operator.operation == "tangent":
        others = attach_tangents(options, tensors | {"out": out, "stats": stats}, others)
    return out, lse, stats, *others


RegardAttention.bind_backward()
for _name in ("forward", "forward_with_max", "forward_with_tangent"):
    register_derivative(LIBRARY, _name, partial(_attach, OPERATORS[_name]))
