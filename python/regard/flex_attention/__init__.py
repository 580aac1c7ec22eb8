"""PyTorch's FlexAttention, with its names, signatures and meaning. Only the import changes.

A call traces `score_mod` and `mask_mod` on symbols (`_tracing`, `_symbols`) and parses each trace into a
typed graph (`_graph`). `_masks` and `_scores` lower the graphs to arguments of `attention`, in plans that are
cached. `_running` then makes the call: directly, or under a compiler from inside a custom operator
(`_operators`).
"""

from regard._frameworks import require

require("torch", __name__)

# These run no attention, so PyTorch's own are exported, and objects pass its `isinstance` checks.
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from regard.flex_attention._attention import flex_attention
from regard.flex_attention._creation import create_block_mask

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]
