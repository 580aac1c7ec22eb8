"""Masks for transformers, in memory linear in the tokens wherever their rule is known.

transformers describes a mask by a function, composed of closures from `masking_utils`. Those that are
Regard's options under another name become a `Pattern`. Any other is evaluated into a boolean mask.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from regard.transformers._models import knows_only_eager


class Pattern(NamedTuple):
    """What a model hands to its layers in place of a mask, as it does FlexAttention's `BlockMask`."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    segment_ids: Tensor | None = None
    key_mask: Tensor | None = None

    @property
    def ndim(self) -> int:
        """Tells transformers that this is a finished mask."""
        return 4


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Pattern | None = None,
    **keywords: Any,
) -> Tensor | Pattern | None:
    if isinstance(attention_mask, Pattern):
        return attention_mask
    whole: dict[str, Any] = keywords | {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    if knows_only_eager(keywords.get("config")):
        return masking_utils.eager_mask(**whole)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    key_mask = None if padding is None else padding[:, None, None, kv_offset : kv_offset + kv_length]
    # A model that allows no skip works on the mask itself. Packing forbids the skip too, for SDPA's sake.
    optional = keywords.get("allow_is_causal_skip", True) or keywords.get("allow_is_bidirectional_skip")

    if mask_function is masking_utils.bidirectional_mask_function and optional:
        return None if key_mask is None else key_mask.expand(-1, -1, q_length, -1)
    ends_with_keys = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if (
        mask_function is masking_utils.causal_mask_function
        and optional
        and ends_with_keys
        and key_mask is None
    ):
        return None
    pattern = _recognize(mask_function, Pattern(key_mask=key_mask)) if ends_with_keys else None
    if pattern is not None and (optional or pattern.segment_ids is not None):
        return pattern
    return masking_utils.sdpa_mask(**whole)


def _recognize(function: Callable[..., Any], pattern: Pattern) -> Pattern | None:
    """`pattern`, narrowed by what `function` hides, or None if that is not known."""
    if function is masking_utils.causal_mask_function:
        return pattern._replace(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return pattern
    # The compiler cannot look into a closure.
    if torch.compiler.is_compiling() or getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    match function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals:
        case "and_masks", {"mask_functions": parts}:
            narrowed: Pattern | None = pattern
            for part in parts:
                narrowed = narrowed and _recognize(part, narrowed)
            return narrowed
        case "sliding_window_overlay", {"sliding_window": size} if pattern.left is None:
            return pattern._replace(left=size - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": size} if pattern.left is None:
            return pattern._replace(left=size, right=size)
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if pattern.segment_ids is None:
            return pattern._replace(segment_ids=ids + 1)
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _recognize(inner, pattern)  # a packed sequence's positions rise by one, as its indices do
    return None
