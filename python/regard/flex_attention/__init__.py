"""PyTorch's FlexAttention, with its names, signatures and meaning. Only the import changes."""

from regard._frameworks import require

require("torch", __name__)

# These only describe a call, so PyTorch's own serve, and pass its `isinstance` checks.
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
