"""`flex_attention` itself: checks the arguments, traces the user's functions and runs the call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from regard.flex_attention._masks import Lists
from regard.flex_attention._operators import dispatch
from regard.flex_attention._private import is_traced
from regard.flex_attention._running import Call, run
from regard.flex_attention._tracing import trace_mask, trace_score, with_tracing
from regard.torch._autograd import attend
from regard.torch._refusals import not_a_tensor

_UNBOUNDED = 1 << 30  # the block size of PyTorch's mask that hides nothing, which fits any lengths


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """PyTorch's function of this name, on Regard's kernels; see docs/flex-attention.md.

    Args:
        query, key, value: [b, h, s, d]. Keys and values may have one batch entry for all.
        score_mod: `(score, b, h, q_idx, kv_idx)` gives the new score from the scaled one.
        block_mask: from this package's `create_block_mask`, or any of PyTorch's.
        scale: multiplies q·k. By default 1 / sqrt(d).
        enable_gqa: lets key and value have fewer heads than query.
        return_lse: also return the logarithm of each softmax's sum.
        kernel_options: tunes PyTorch's kernels, and changes no result. Regard's choose their own tiles.
        return_aux: also return an `AuxOutput` with these fields. `lse` has a gradient.

    Raises:
        NotImplementedError: for an operation that cannot be traced, which it names.
    """
    _check(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux")
    for name, given, kind in (
        ("block_mask", block_mask, BlockMask),
        ("kernel_options", kernel_options, Mapping),
        ("return_aux", return_aux, AuxRequest),
    ):
        if given is not None and not isinstance(given, kind):
            raise TypeError(f"{name} has type {type(given).__name__}; it must be {kind.__name__} or None")
    device = query.device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        query, key, value = [
            tensor.to(torch.get_autocast_dtype(device.type)) for tensor in (query, key, value)
        ]
    if key.shape[0] != query.shape[0]:
        key, value = [tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value)]

    traced = is_traced(query)
    lists = None if block_mask is None else _lists_of(block_mask, query, key, traced)
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    with_max_scores = return_aux is not None and return_aux.max_scores

    def trace_and_run() -> list[Tensor]:
        score = None if score_mod is None else trace_score(score_mod, device)
        mask = None if block_mask is None else trace_mask(block_mask.mask_mod, device)
        call = Call(query, key, value, scale, score, mask, lists)
        if traced:
            return dispatch(call, with_max_scores)
        return run(call, lambda options, tensors: attend(options, tensors, with_lse, with_max_scores))

    out, *rows = with_tracing(trace_and_run)
    out = out if out.dtype == query.dtype else out.to(query.dtype)
    if return_aux is not None:
        return out, AuxOutput(rows[0] if with_lse else None, rows[-1].detach() if with_max_scores else None)
    return (out, rows[0]) if return_lse else out


def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise not_a_tensor(name, tensor)
        if tensor.is_nested or tensor.dim() != 4:
            raise NotImplementedError(f"{name} must be a dense tensor of 4 axes, [b, h, s, d]")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; set enable_gqa=True")
    if key.shape[0] != query.shape[0] and key.shape[0] != 1:
        raise ValueError(
            f"query has {query.shape[0]} batch entries and key {key.shape[0]}, and not as many or 1"
        )


def _lists_of(block_mask: BlockMask, query: Tensor, key: Tensor, traced: bool) -> Lists:
    queries, keys = block_mask.seq_lengths
    if (queries != query.shape[2] or keys != key.shape[2]) and min(block_mask.BLOCK_SIZE) != _UNBOUNDED:
        raise RuntimeError(
            f"block_mask was created for {queries} queries and {keys} keys, "
            f"and the call has {query.shape[2]} and {key.shape[2]}"
        )
    tensors = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        tensors += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    for tensor in tensors:
        if tensor.device != query.device:
            raise RuntimeError(f"block_mask is on {tensor.device} and query on {query.device}")
    return Lists(tensors, block_mask.BLOCK_SIZE, not traced or hasattr(block_mask, "has_own_lists"))
