"""The public call."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from regard._arguments import DEFAULTS, Options, Window, read_keywords, results_for, window_sides
from regard._reports import Explanation, explain_call
from regard.torch._autograd import attend, needs_backward, with_determinism
from regard.torch._dropout import draw_rng_state
from regard.torch._inference import WorkList, check_inference, infer
from regard.torch._launch import Tensors
from regard.torch._operators import check
from regard.torch._private import is_any_autocast_enabled
from regard.torch._refusals import not_a_tensor

Keywords = dict[str, Any]

# For each input, the types that autocast converts. A float32 bias is legal as it is, and more exact.
_HALVES = (torch.float16, torch.bfloat16)
_AUTOCAST = {"bias": _HALVES, **dict.fromkeys("qkv", (*_HALVES, torch.float32))}


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    **keywords: Any,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    rng_state: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_kv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    segment_ids_q: Tensor | None = None,
    segment_ids_kv: Tensor | None = None,
    segment_pos_q: Tensor | None = None,
    segment_pos_kv: Tensor | None = None,
    page_table: Tensor | None = None,
    draft_mask: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    precision: str | None = None,
    block_indices: Tensor | None = None,
    block_mask_indices: Tensor | None = None,
    block_masks: Tensor | None = None,
    relative_bias: Tensor | None = None,
    score_function: str | None = None,
    score_floats: Tensor | None = None,
    score_integers: Tensor | None = None,
    out: Tensor | None = None,
    work_list: WorkList | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Fused attention. All options combine; docs/semantics.md defines them exactly.

    Args:
        q, k, v: float32, float16 or bfloat16, with any strides. k and v may have fewer heads than q.
            For forward only, both may be float8_e4m3fn. Then q may be too, and `out` is bfloat16.
        layout: the order of their axes: "bshd", "bhsd", "sbhd", or "thd" for packed sequences.
        scale: multiplies q·k. By default 1 / sqrt(dim).
        causal: hides the keys after each query's diagonal.
        window: how many keys are visible (left, right) of the diagonal. None leaves a side open.
        align: where the diagonal lies: "top_left", or "bottom_right", the default.
        mask: boolean, true where a key is visible. It broadcasts to [b, h, sq, skv].
        bias: added to the scores. It broadcasts to [b, h, sq, skv], and has q's type or float32.
        alibi_slopes: [h] or [b, h]. Scores fall by the slope times the distance from the diagonal.
        softcap: scaled scores become softcap * tanh(score / softcap).
        sinks: [h], one more logit in each softmax, with no value.
        dropout_p: the probability that a weight is dropped.
        rng_state: two int64 values that decide the dropout mask. By default PyTorch's generator draws them.
        seqlens_q, seqlens_kv: [b], the real lengths of padded sequences.
        cu_seqlens_q, cu_seqlens_kv: [b + 1], where each sequence starts, with "thd".
        max_seqlen_q, max_seqlen_kv: hints at the longest sequence. The result is right whatever they are.
        segment_ids_q, segment_ids_kv: [b, s]. A token sees only its own segment, and 0 is padding.
        segment_pos_q, segment_pos_kv: [b, s], positions within the segments.
        page_table: [b, pages]. k and v are then [total pages, page size, heads, dim]. Forward only.
        draft_mask: boolean [b, m, m] or [m, m]. In a sequence of up to m queries, which are also its last
            keys, it says which of those keys each query sees. Forward only.
        q_descale, k_descale, v_descale: what 8-bit inputs are multiplied by. float32; they broadcast to
            [b, kv heads].
        precision: "8bit" lets Regard round 16-bit inputs to 8 bits, where that is faster. Forward only.
        block_indices: [b or 1, h or 1, query blocks, n]. Each 128 queries see only the blocks of 128 keys
            that their row lists, in rising order and then -1.
        block_mask_indices, block_masks: for each listed block, -1 or its place in boolean [masks, 128, 128].
        relative_bias: float32; broadcasts to [b, h, sq + skv - 1]. Element j - i + sq - 1 is added to the
            score of query i and key j.
        score_function: replaces each scaled score; docs/score-functions.md gives the text's form.
        score_floats, score_integers: float32 [n] and integer [n], which that function may load.
        out: where to write the result. As with PyTorch's own `out`, no input may need a gradient.
        work_list: shared by the layers of one serving step, to save launches. No input may need a gradient.
        deterministic: whether backward gives the same bits every time. None follows
            `torch.use_deterministic_algorithms` and REGARD_DETERMINISTIC.
        return_lse: also return the logarithm of each softmax's sum: float32 [b, h, sq], or [h, tokens].
        return_max_logit: also return each head's largest visible score: float32 [h], with no gradient.
        backend: the back end that must run the call. By default the first that is able does.

    Returns:
        `out` in q's layout, or a tuple of it and what else is asked for. `out` and `lse` have first and
        second derivatives by q, k, v, bias and sinks. With `relative_bias` or a score function they have
        gradients alone, also by `relative_bias` and `score_floats`.

    Raises:
        TypeError, ValueError: for bad input.
        regard.Unsupported: if the named back end cannot run the call.
    """
    left, right = window_sides(window)
    # fmt: off
    options = {
        "layout": layout, "scale": scale, "causal": causal, "window_left": left, "window_right": right,
        "align": align, "softcap": softcap, "dropout_p": dropout_p, "max_seqlen_q": max_seqlen_q,
        "max_seqlen_kv": max_seqlen_kv, "deterministic": deterministic, "backend": backend,
        "precision": precision, "score_function": score_function,
    }
    tensors = {
        "q": q, "k": k, "v": v, "mask": mask, "bias": bias, "alibi_slopes": alibi_slopes, "sinks": sinks,
        "rng_state": rng_state, "seqlens_q": seqlens_q, "seqlens_kv": seqlens_kv,
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": cu_seqlens_kv, "page_table": page_table,
        "segment_ids_q": segment_ids_q, "segment_ids_kv": segment_ids_kv,
        "segment_pos_q": segment_pos_q, "segment_pos_kv": segment_pos_kv,
        "draft_mask": draft_mask, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale,
        "block_indices": block_indices, "block_mask_indices": block_mask_indices, "block_masks": block_masks,
        "relative_bias": relative_bias, "score_floats": score_floats, "score_integers": score_integers,
        "out": out,
    }
    # fmt: on
    outputs = attend_as_given(options, tensors, return_lse, work_list, return_max_logit)
    if not (return_lse or return_max_logit):
        return outputs[0]
    return tuple(outputs[n] for n in range(1 + bool(return_lse) + bool(return_max_logit)))


def attend_by_keywords(q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> Tensor:
    """`attention` in less host time, where few keywords are given. `layout` and `dropout_p` are required."""
    options: Options = {}
    given = {"q": q, "k": k, "v": v}
    for name, value in keywords.items():
        (options if name in DEFAULTS else given)[name] = value
    if "window" in given:
        options["window_left"], options["window_right"] = window_sides(given.pop("window"))
    return attend_as_given(options, given, False)[0]


@torch.fx.wrap
def attend_as_given(
    options: Options,
    given: Mapping[str, Any],
    return_lse: bool,
    work_list: WorkList | None = None,
    return_max_logit: bool = False,
) -> Sequence[Tensor]:
    """`attend` on a caller's arguments, which may still need checking, autocast and a state for dropout."""
    tensors = _read_tensors(given)
    if options["dropout_p"] and "rng_state" not in tensors:
        tensors["rng_state"] = draw_rng_state(tensors["q"].device)
    if work_list is not None or "out" in tensors:
        outputs = infer(options, tensors, return_lse, return_max_logit, work_list)
    else:
        outputs = attend(options, tensors, return_lse, return_max_logit)
    return (*outputs[:-1], largest_by_head(outputs[-1])) if return_max_logit else outputs


def largest_by_head(max_scores: Tensor) -> Tensor:
    """Reduces each row's largest score, [b, h, sq] or [h, tokens], to [h]."""
    if max_scores.numel() == 0:
        return max_scores.new_full(max_scores.shape[-2:-1], -math.inf)
    return max_scores.amax((0, 2) if max_scores.dim() == 3 else 1)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor | None = None,
    work_list: WorkList | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    **keywords: Any,
) -> Explanation:
    """What `attention` would run for these arguments, and each back end's verdict. It runs nothing."""
    options, tensors = read_arguments(q, k, v, keywords, out)
    results = results_for(return_lse, return_max_logit)
    if out is not None or work_list is not None:
        check_inference(tensors, work_list)
    if out is not None:
        return explain_call(options, tensors, results[1:])
    return explain_call(options, tensors, (*results, "stats") if needs_backward(tensors) else results)


def read_arguments(
    q: Tensor, k: Tensor, v: Tensor, keywords: Options, out: Tensor | None = None
) -> tuple[Options, Tensors]:
    """The options and tensors that `attention` would pass on, for planning a call without running it."""
    options, given = read_keywords(q, k, v, with_determinism(keywords))
    tensors = _read_tensors(given | {"out": out})
    check(options, tensors)
    if q.is_meta:
        raise ValueError("q is on meta; Regard runs on cpu and cuda devices")
    return options, tensors


def _read_tensors(given: Mapping[str, Any]) -> Tensors:
    """The tensors that are not None, converted as autocast asks."""
    tensors = {}
    for name, value in given.items():
        if value is None and name not in ("q", "k", "v"):
            continue
        if not isinstance(value, Tensor):
            raise not_a_tensor(name, value)
        tensors[name] = value
    return _autocast(tensors) if is_any_autocast_enabled() else tensors


def _autocast(tensors: Tensors) -> Tensors:
    device_type, has_8_bits = tensors["q"].device.type, tensors["q"].dtype == torch.float8_e4m3fn
    if device_type == "meta" or has_8_bits or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return {name: t.to(dtype) if t.dtype in _AUTOCAST.get(name, ()) else t for name, t in tensors.items()}
