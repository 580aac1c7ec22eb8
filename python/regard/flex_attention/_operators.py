"""`flex_attention` as one custom operator, for compilers.

What a call runs depends on the values in the mask's lists, which a compiler cannot read while it traces. So
the operator takes the traces as arguments, and is lowered when it runs.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from regard._arguments import Options
from regard._shapes import Spec, result_spec
from regard.flex_attention._masks import Lists
from regard.flex_attention._running import Call, run
from regard.flex_attention._symbols import Trace
from regard.torch._autograd import RegardAttention, with_determinism
from regard.torch._launch import Tensors, launch

# `inputs` are q, k, v and the score function's tensors. `fixed` are the mask's lists and tensors.
_CALL = (
    "Tensor[] inputs, Tensor[] fixed, float? scale, str score, SymInt[] score_integers, float[] score_reals, "
    "str mask, SymInt[] mask_integers, float[] mask_reals, int list_count, SymInt[] block_size, bool are_own"
)
_NO_TRACE = Trace("", (), (), ())
_NO_LISTS = Lists((), (), False)


def dispatch(call: Call, with_max_scores: bool) -> list[Tensor]:
    """Calls the operator. Returns `out`, `lse` and, if asked, `max_scores`."""
    score = _NO_TRACE if call.score is None else call.score
    mask = _NO_TRACE if call.mask is None else call.mask
    lists = _NO_LISTS if call.lists is None else call.lists
    results: list[Tensor] = torch.ops.regard.flex_forward(
        [call.query, call.key, call.value, *score.tensors],
        [*lists.tensors, *mask.tensors],
        call.scale,
        *(score.text, score.integers, score.reals),
        *(mask.text, mask.integers, mask.reals),
        *(len(lists.tensors), lists.block_size, lists.are_own),
        with_max_scores,
    )
    return results[:-1]


def _unflatten(inputs: list[Tensor], fixed: list[Tensor], *rest: Any) -> Call:
    scale, score, mask, (count, block_size, are_own) = rest[0], rest[1:4], rest[4:7], rest[7:]
    q, k, v, *captured = inputs
    return Call(
        *(q, k, v, scale),
        Trace._make((*score, captured)) if score[0] else None,
        Trace._make((*mask, fixed[count:])) if mask[0] else None,
        Lists(fixed[:count], block_size, are_own),
    )


def _results(with_max_scores: bool) -> tuple[str, ...]:
    return "out", "lse", *["max_scores"] * with_max_scores, "stats"


def _empty_results(inputs: Sequence[Tensor], with_max_scores: bool) -> list[Tensor]:
    given = zip("qkv", inputs, strict=False)
    known = {name: Spec(str(t.dtype).removeprefix("torch."), t.shape, t.stride()) for name, t in given}
    specs = [result_spec(name, "bhsd", known) for name in _results(with_max_scores)]
    return [inputs[0].new_empty_strided(s.shape, s.strides, dtype=getattr(torch, s.dtype)) for s in specs]


def _as_promised(tensor: Tensor, empty: Tensor) -> Tensor:
    """`tensor` with the strides of `empty`, which the fake implementation promised the compiler."""
    return tensor if tensor.stride() == empty.stride() else empty.copy_(tensor)


def _forward(*arguments: Any) -> list[Tensor]:
    *flat, with_max_scores = arguments
    saved = []

    def attend(options: Options, tensors: Tensors) -> Sequence[Tensor]:
        *results, stats = launch("forward", with_determinism(options), tensors, _results(with_max_scores))
        saved.append(stats)
        return results

    with torch.no_grad():
        results = [*run(_unflatten(*flat), attend), *saved]
    return list(map(_as_promised, results, _empty_results(flat[0], with_max_scores)))


def _backward(
    saved: list[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
    wanted: list[bool],
    inputs: list[Tensor],
    *rest: Any,
) -> list[Tensor]:
    """Runs the call again under autograd, so that gradients flow through the tables to the captured tensors.

    Attention's forward kernel is not run again: `saved` stands in for its results.
    """

    def attend(options: Options, tensors: Tensors) -> Sequence[Tensor]:
        results = tuple(tensor.detach() for tensor in saved)
        return RegardAttention.apply(*tensors.values(), (with_determinism(options), tensors, results))

    with torch.inference_mode(False), torch.enable_grad():  # enable_grad is not enough in an operator
        inputs = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(inputs, wanted, strict=True)]
        leaves = list(compress(inputs, wanted))
        results = run(_unflatten(inputs, *rest), attend)
        seeds = [dout] if dlse is None else [dout, dlse]
        if not results[0].requires_grad:  # as when score_mod only compares the captured tensors
            return list(map(torch.zeros_like, leaves))
        gradients = torch.autograd.grad(results[: len(seeds)], leaves, seeds, materialize_grads=True)
    # Captured tensors' gradients may be views of one tensor, and an operator's results must not alias.
    own = sum(wanted[:3])
    return [
        _as_promised(gradient, torch.empty_like(leaf)) if n < own else torch.empty_like(leaf).copy_(gradient)
        for n, (gradient, leaf) in enumerate(zip(gradients, leaves, strict=True))
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.rest = inputs[2:-1]
    ctx.save_for_backward(output[0], output[1], output[-1], *inputs[0], *inputs[1])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    out, lse, stats, *tensors = ctx.saved_tensors
    wanted = ctx.needs_input_grad[0]
    inputs, fixed = tensors[: len(wanted)], tensors[len(wanted) :]
    dout, dlse = torch.zeros_like(out) if gradients[0] is None else gradients[0], gradients[1]
    found = iter(
        torch.ops.regard.flex_backward([out, lse, stats], dout, dlse, wanted, inputs, fixed, *ctx.rest)
    )
    # Autograd takes any empty list for a list of tensors, and expects an empty list as its gradient.
    others: list[Any] = [[] if value == [] else None for value in ctx.rest]
    return [next(found) if flag else None for flag in wanted], [None] * len(fixed), *others, None


def _define(name: str, function: Any, parameters: str) -> Any:
    schema, tags = f"({parameters}) -> Tensor[]", [torch.Tag.cudagraph_unsafe]
    return torch.library.custom_op(f"regard::{name}", function, mutates_args=(), schema=schema, tags=tags)


_FORWARD = _define("flex_forward", _forward, f"{_CALL}, bool with_max_scores")
_FORWARD.register_fake(lambda inputs, *rest: _empty_results(inputs, rest[-1]))
_FORWARD.register_autograd(_differentiate, setup_context=_save)
_BACKWARD = _define(
    "flex_backward", _backward, f"Tensor[] saved, Tensor dout, Tensor? dlse, bool[] wanted, {_CALL}"
)
_BACKWARD.register_fake(lambda *arguments: list(map(torch.empty_like, compress(arguments[4], arguments[3]))))
