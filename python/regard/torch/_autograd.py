"""Derivatives, and the choice between the direct path to the library and the operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling

from regard._options import Options
from regard._tensors import GRADIENTS, INPUTS
from regard.torch import _operators as operators
from regard.torch._launch import Tensors, launch

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_GRADIENT_OF = {name: gradient for gradient, name in GRADIENTS.items()}


def attend(options: Options, tensors: Tensors, return_lse: bool) -> Sequence[Tensor]:
    """Differentiable `[out]`, or `[out, lse]`."""
    results = ("out", "lse") if return_lse else ("out",)
    if _transformed():
        return _under_transforms(*operators.flatten(INPUTS, options, tensors))[: len(results)]
    if _observed(tensors):
        return operators.forward(options, tensors, results)
    if needs_backward(tensors):
        return _apply_direct(*tensors.values(), (options, tensors, (*results, "stats")))
    return launch(options, tensors, results)


def needs_backward(tensors: Tensors) -> bool:
    if is_grad_enabled():
        for tensor in tensors.values():
            if tensor.requires_grad:
                return True
    return False


def _transformed() -> bool:
    """Under `torch.func` or forward-mode differentiation."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def _under_transforms(*arguments: Any) -> Sequence[Tensor]:
    if is_compiling():
        from regard.torch._in_graph import apply
    else:
        apply = Transformable.apply
    outputs: Sequence[Tensor] = apply(*arguments)
    return outputs


def _observed(tensors: Tensors) -> bool:
    """Whether a compiler, a tracer, a mode or a subclass needs the call to go through the dispatcher."""
    if is_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    for tensor in tensors.values():
        if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():  # a view whose sign the dispatcher applies
            return True
    return tensors["q"].is_meta


def save(ctx: Any, inputs: Tensors, out: Tensor, stats: Tensor) -> None:
    ctx.names = tuple(inputs)
    ctx.save_for_backward(*inputs.values(), out, stats)
    ctx.set_materialize_grads(False)


def backward_inputs(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> dict[str, Tensor]:
    """What `save` kept, and the results' gradients."""
    tensors = dict(zip((*ctx.names, "out", "stats"), ctx.saved_tensors, strict=True))
    tensors["dout"] = torch.zeros_like(tensors["out"]) if dout is None else dout
    if dlse is not None:
        tensors["dlse"] = dlse
    return tensors


def _backward(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None = None, *_: Any
) -> tuple[Tensor | None, ...]:
    options, arguments = ctx.call  # the names of the function's leading arguments, which are its tensors
    needed = ctx.needs_input_grad
    if "alibi_slopes" in arguments and needed[arguments.index("alibi_slopes")]:
        raise NotImplementedError("attention has no gradient for alibi_slopes; detach them, or learn a bias")
    places = {
        _GRADIENT_OF[name]: place
        for place, name in enumerate(arguments)
        if needed[place] and name in _GRADIENT_OF
    }
    tensors, results = backward_inputs(ctx, dout, dlse), tuple(places)

    if is_grad_enabled() or _transformed():
        gradients = _FirstOrder.apply(options, tuple(tensors), results, *tensors.values())
    else:
        gradients = (operators.backward if _observed(tensors) else launch)(options, tensors, results)
    by_place: list[Tensor | None] = [None] * len(needed)
    for place, gradient in zip(places.values(), gradients, strict=True):
        by_place[place] = gradient
    return tuple(by_place)


def _refuse_forward_mode(ctx: Any, *tangents: Any) -> Any:
    raise NotImplementedError("attention has no forward-mode derivative")


def _refuse_second_order(ctx: Any, *gradients: Any) -> Any:
    raise NotImplementedError("attention has no second derivative")


class _Direct(Function):
    """For plain eager calls. A function without `setup_context` costs far less host time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        options, tensors, results = arguments[-1]  # the others are the same tensors, for autograd to see
        outputs = launch(options, tensors, results)
        stats = outputs.pop()
        save(ctx, tensors, outputs[0], stats)
        ctx.call = options, ctx.names
        return tuple(outputs)

    backward = staticmethod(_backward)


# What `Function.apply` calls once it has found that no transform is active, as `attend` already has.
_apply_direct: Callable[..., Sequence[Tensor]] = super(Function, _Direct).apply


def _setup_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    options, tensors = operators.unflatten(INPUTS, inputs)
    out, _, stats = output
    ctx.mark_non_differentiable(stats)
    ctx.call = options, INPUTS
    save(ctx, tensors, out, stats)


class Transformable(Function):
    """The forward operator for `torch.func`, which cannot use the derivative registered with an operator."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.regard.forward(*arguments)

    setup_context = staticmethod(_setup_operator)
    backward = staticmethod(_backward)
    jvp = staticmethod(_refuse_forward_mode)


class _FirstOrder(Function):
    """The backward operator inside a graph, where a derivative of it must fail and not count as zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(options: Options, names: Sequence[str], results: tuple[str, ...], *values: Tensor) -> Any:
        return tuple(operators.backward(options, dict(zip(names, values, strict=True)), results))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    backward = staticmethod(_refuse_second_order)
    jvp = staticmethod(_refuse_forward_mode)


torch.library.register_autograd("regard::forward", _backward, setup_context=_setup_operator)
torch.library.register_autograd("regard::backward", _refuse_second_order)
