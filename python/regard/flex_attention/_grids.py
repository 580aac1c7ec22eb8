"""A mask as a grid, [b or 1, h or 1, rows, columns], of each block's state: HIDDEN, PARTIAL or WHOLE."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard.flex_attention._evaluation import Places, Sizes
from regard.flex_attention._graph import Node, read
from regard.flex_attention._intervals import bound
from regard.flex_attention._symbols import Trace

HIDDEN, PARTIAL, WHOLE = range(3)
BLOCK = 128  # REGARD_BLOCK_TOKENS

# Work is done in pieces to bound its memory. They fit a CPU's cache, and are large enough on a GPU to hide
# the cost of launches.
_PAIRS_IN_A_PIECE = {"cpu": 2**20, "cuda": 2**24}
_BLOCKS_IN_A_PIECE = 2**20


class Side(NamedTuple):
    """The queries or the keys, in blocks."""

    length: int
    block: int

    @property
    def blocks(self) -> int:
        return (self.length + self.block - 1) // self.block

    def tokens(self, device: torch.device) -> Tensor:
        """The tokens of each block, as a row. The last block is padded with copies of the last token."""
        block = min(self.block, self.length)
        tokens = torch.arange(self.blocks * block, dtype=torch.int32, device=device)
        return tokens.clamp_(max=self.length - 1).view(-1, block)

    def ends(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each block's first and last token."""
        first = torch.arange(0, self.length, self.block, device=device)
        return first, (first + self.block).clamp_(max=self.length) - 1


Sides = tuple[Side, Side]


def sides_of(sizes: Sizes, block_size: Sequence[int]) -> Sides:
    return Side(sizes.query, block_size[0]), Side(sizes.key, block_size[1])


def read_mask(trace: Trace) -> Node:
    mask = read(trace)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask_mod returns {mask.dtype}; it must return torch.bool")
    return mask


def shape_for(mask: Node, sizes: Sizes, sides: Sides) -> tuple[int, ...]:
    """The shape of the mask's grid. Its batch or head axis has size 1 if the mask ignores that index."""
    leading = (getattr(sizes, index) if index in mask.inputs else 1 for index in ("batch", "head"))
    return *leading, *(side.blocks for side in sides)


def estimate(
    mask: Node, sizes: Sizes, sides: Sides, device: torch.device, tensors: Sequence[Tensor]
) -> Tensor:
    """The mask's grid by interval arithmetic. HIDDEN and WHOLE are certain, and PARTIAL means unknown."""
    grid = torch.empty(shape_for(mask, sizes, sides), dtype=torch.uint8, device=device)
    queries, keys = (side.tokens(device) for side in sides)
    step = max(_BLOCKS_IN_A_PIECE // grid[:, :, 0].numel(), 1)
    for first in range(0, len(queries), step):
        rows = slice(first, first + step)
        whole, shown = bound(mask, sizes, queries[rows], keys, tensors)
        grid[:, :, rows] = whole.view(torch.uint8) + shown.view(torch.uint8)
    return grid


def pieces(blocks: Tensor, sides: Sides) -> Iterator[tuple[int, Places]]:
    """Splits `blocks`, rows of (batch, head, row, column), into pieces that are evaluated one at a time.

    Yields each piece's number of blocks n, and its indices, which broadcast to [n, 1, queries, keys].
    """
    queries, keys = (side.tokens(blocks.device) for side in sides)
    step = max(_PAIRS_IN_A_PIECE[blocks.device.type] // (queries.shape[1] * keys.shape[1]), 1)
    for first in range(0, len(blocks), step):
        batch, head, row, column = blocks[first : first + step].unbind(1)
        places = {
            "batch": batch.view(-1, 1, 1, 1),
            "head": head.view(-1, 1, 1, 1),
            "query": queries[row][:, None, :, None],
            "key": keys[column][:, None, None],
        }
        yield len(batch), places


def states_of(masks: Tensor) -> Tensor:
    """The state of each block, from its evaluated mask."""
    flags = masks.flatten(1).view(torch.uint8)
    return flags.amin(1) + flags.amax(1)


def regrid(grid: Tensor, old: Sides, new: Sides) -> tuple[Tensor, Tensor]:
    """The least and the greatest state of the old blocks that each new block overlaps."""
    least = most = grid
    for axis, before, after in zip((2, 3), old, new, strict=True):
        if before != after:
            first, last = (end[:, None] // before.block for end in after.ends(grid.device))
            span = torch.arange(min((after.block - 2) // before.block + 2, before.blocks), device=grid.device)
            overlapped: Any = (*[slice(None)] * axis, torch.minimum(first + span, last))
            least, most = least[overlapped].amin(axis + 1), most[overlapped].amax(axis + 1)
    return least, most


def to_lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of chosen columns, and all its columns: the chosen first, both groups in order."""
    width = chosen.shape[-1]
    columns = torch.arange(width, dtype=torch.int32, device=chosen.device)
    so_far = chosen.cumsum(-1, dtype=torch.int32)
    counts = so_far[..., -1:] if width else so_far.sum(-1, keepdim=True, dtype=torch.int32)
    places = torch.where(chosen, so_far - 1, columns - so_far + counts).long()
    ordered = torch.empty(chosen.shape, dtype=torch.int32, device=chosen.device)
    ordered.scatter_(-1, places, columns.expand_as(places))
    return counts[..., 0].clone(memory_format=torch.contiguous_format), ordered
