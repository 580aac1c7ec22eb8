"""A `BlockMask` as arguments of `attention`.

A key is visible if its block is listed as full, or is listed as partial and `mask_mod` shows the key.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from regard.flex_attention._evaluation import Program, Sizes, evaluate
from regard.flex_attention._graph import Node, apply, load, number, signature
from regard.flex_attention._grids import (
    BLOCK,
    HIDDEN,
    PARTIAL,
    WHOLE,
    Sides,
    estimate,
    pieces,
    read_mask,
    regrid,
    shape_for,
    sides_of,
    states_of,
    to_lists,
)
from regard.flex_attention._plan_cache import PlanCache, is_capturing
from regard.flex_attention._private import version_of
from regard.flex_attention._symbols import INDICES, Trace

_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class Lists(NamedTuple):
    """The block lists of a `BlockMask`."""

    tensors: Sequence[Tensor]
    """The first two of `_NAMES`, or all."""
    block_size: Sequence[int]
    are_own: bool
    """False if the tensors may be buffers that a compiled graph refills without changing their versions."""


class Band(NamedTuple):
    """Query i sees the keys from i + shift - left to i + shift + right."""

    shift: int = 0
    left: int | None = None
    right: int | None = None

    def nearest(self, distances: range, device: torch.device) -> Tensor:
        """For each distance `key - query`, the nearest distance that is visible."""
        low = distances.start if self.left is None else self.shift - self.left
        high = distances.stop if self.right is None else self.shift + self.right
        return torch.arange(distances.start, distances.stop, device=device).clamp_(low, high)

    def options(self) -> dict[str, Any]:
        causal = self.right == 0
        return {
            "align": "bottom_right" if self.shift else "top_left",
            "causal": causal,
            "window_left": self.left,
            "window_right": None if causal else self.right,
        }


class MaskPlan(NamedTuple):
    """A mask lowered to a band, or to the core's lists of 128 by 128 blocks."""

    band: Band = Band()
    tensors: dict[str, Tensor] = {}  # noqa: RUF012
    programs: Sequence[tuple[int, Program]] = ()
    """If the mask captures a tensor: for each piece of the partial blocks, its size and its program."""

    def arguments(self, captured: Sequence[Tensor]) -> dict[str, Tensor]:
        if not self.programs:
            return self.tensors
        masks = [program(captured)[0].expand(count, -1, -1, -1) for count, program in self.programs]
        return self.tensors | {"block_masks": _full_size(torch.cat(masks) if len(masks) > 1 else masks[0])}


class _ListPlans:
    """The cached plans for one `BlockMask`'s lists, which are valid until a list is replaced or changed."""

    def __init__(self, lists: Lists) -> None:
        self.plans = PlanCache()
        self._tensors = [weakref.ref(tensor) for tensor in lists.tensors]
        self._versions = [version_of(tensor) for tensor in lists.tensors]
        self._copies = None if self._counts_changes(lists) else [tensor.clone() for tensor in lists.tensors]

    def _counts_changes(self, lists: Lists) -> bool:
        """Whether version counters show every change. If not, the lists are compared with copies."""
        return lists.are_own and None not in self._versions

    def matches(self, lists: Lists) -> bool:
        tensors = lists.tensors
        if [version_of(tensor) for tensor in tensors] != self._versions:
            return False
        if any(known() is not tensor for known, tensor in zip(self._tensors, tensors, strict=True)):
            return False
        if self._counts_changes(lists) or is_capturing(tensors[0].device):
            return True
        return self._copies is not None and all(map(torch.equal, self._copies, tensors))


_PLANS_BY_LISTS = WeakIdKeyDictionary()  # keyed by kv_indices, so an entry dies with its BlockMask


def plan_mask(lists: Lists, trace: Trace, sizes: Sizes) -> MaskPlan:
    indices = lists.tensors[1]
    known: _ListPlans | None = _PLANS_BY_LISTS.get(indices)
    if known is None or not known.matches(lists):
        known = _PLANS_BY_LISTS[indices] = _ListPlans(lists)
    key = (signature(trace), sizes, *lists.block_size)
    return known.plans.get(key, indices.device, lambda: _plan(lists, read_mask(trace), sizes))


def _plan(lists: Lists, mask: Node, sizes: Sizes) -> MaskPlan:
    """Converts the lists to the core's block size, and evaluates the partial blocks or prepares to."""
    given, sides = sides_of(sizes, lists.block_size), sides_of(sizes, (BLOCK, BLOCK))
    grid = _to_grid(lists.tensors, sizes, given)
    if (band := _as_band(mask, grid, sizes, given)) is not None:
        return MaskPlan(band)

    least, most = regrid(grid, given, sides)
    if not mask.captures:
        shown = estimate(mask, sizes, sides, grid.device, ())
        least, most = (torch.where(states == PARTIAL, shown, states) for states in (least, most))
    states = torch.where(least == most, most, PARTIAL)
    if any(side.block % BLOCK and side.blocks > 1 for side in given):
        mask = _within_lists(mask, grid, given)

    # Batch entries and heads that the mask does not tell apart share their evaluated blocks.
    shape = shape_for(mask, sizes, sides)
    partial = states == PARTIAL
    for axis in (0, 1):
        partial = partial.any(axis, keepdim=True) if shape[axis] == 1 else partial
    blocks = partial.expand(shape).nonzero()
    if len(blocks) == 0:
        return MaskPlan(tensors=_to_arguments(states))
    numbers = torch.arange(len(blocks), device=grid.device)
    programs, masks = [], {}
    if mask.captures:
        programs = [
            (n, Program([mask], places, grid.device, _is_small)) for n, places in pieces(blocks, sides)
        ]
    else:
        numbers, distinct = _evaluate_once(mask, blocks, sides)
        masks = {"block_masks": _full_size(distinct)}
    mask_indices = torch.zeros(shape, dtype=torch.int32, device=grid.device)
    mask_indices[blocks.unbind(1)] = numbers.int()
    if not mask.captures:
        states = torch.where(states == PARTIAL, states_of(distinct)[mask_indices], states)
    return MaskPlan(tensors=_to_arguments(states, mask_indices) | masks, programs=programs)


def _to_grid(lists: Sequence[Tensor], sizes: Sizes, sides: Sides) -> Tensor:
    """The grid that the lists describe, in their own block size."""
    rows, columns = (side.blocks for side in sides)
    grids = []
    for n, state in zip(range(0, len(lists), 2), (PARTIAL, WHOLE), strict=False):
        counts, indices = lists[n : n + 2]
        if not 2 <= indices.dim() <= 4 or counts.shape != indices.shape[:-1] or counts.shape[-1] < rows:
            raise ValueError(
                f"block_mask's {_NAMES[n]} has shape {list(counts.shape)} and its {_NAMES[n + 1]} "
                f"{list(indices.shape)}; they must be [b, h, {rows}] and [b, h, {rows}, n]"
            )
        listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., :rows, None]
        indices = indices[..., :rows, :]
        if (outside := listed & ((indices < 0) | (indices >= columns))).any():
            raise ValueError(
                f"block_mask's {_NAMES[n + 1]} lists block {indices[outside][0]}; there are {columns}"
            )
        grid = torch.zeros((*counts.shape[:-1], rows, columns + 1), dtype=torch.uint8, device=indices.device)
        grid = grid.scatter_(-1, torch.where(listed, indices, columns).long(), state)[..., :columns]
        grid = grid[(None,) * (4 - grid.dim())]
        for axis in (0, 1):
            if grid.shape[axis] not in (1, sizes[axis]):  # PyTorch's kernels take the index modulo this size
                grid = grid.index_select(
                    axis, torch.arange(sizes[axis], device=grid.device) % grid.shape[axis]
                )
        grids.append(grid)
    return torch.maximum(*grids) if len(grids) == 2 else grids[0]


def _as_band(mask: Node, grid: Tensor, sizes: Sizes, sides: Sides) -> Band | None:
    """The mask as a band, if it shows one run of distances and the lists neither hide nor add any key."""
    if mask.captures or mask.drift != 0 or mask.inputs & {"batch", "head"}:
        return None
    places = sizes.every_distance()
    distances = places["key"]
    shown = evaluate([mask], places, torch.device("cpu"), ())[0].flatten().expand(len(distances)).nonzero()
    if len(shown) == 0:
        return None
    low, high = distances[int(shown[0])], distances[int(shown[-1])]
    if high - low + 1 != len(shown):
        return None
    low_is_open, high_is_open = low == distances[0], high == distances[-1]
    shifts = [shift for shift in (0, sizes.key - sizes.query) if low <= shift <= high]
    if not shifts:
        return None
    (first_query, last_query), (first_key, last_key) = (side.ends(grid.device) for side in sides)
    nearest, farthest = first_key - last_query[:, None], last_key - first_query[:, None]
    touched, covered = (nearest <= high) & (farthest >= low), (nearest >= low) & (farthest <= high)
    if ((touched & (grid == HIDDEN)) | (~covered & (grid == WHOLE))).any():
        return None
    shift = high if high in shifts else shifts[0]
    return Band(
        shift, None if low_is_open else shift - low, None if high_is_open and high != shift else high - shift
    )


def _within_lists(mask: Node, grid: Tensor, sides: Sides) -> Node:
    """Folds the lists into the mask, for when one of the core's blocks overlaps several of the lists'."""
    batch, head, *tokens = (Node(index, (), torch.int32) for index in INDICES)
    leading = [
        index if size > 1 else number(0) for index, size in zip((batch, head), grid.shape, strict=False)
    ]
    blocks = [apply("floor_divide", t, number(side.block)) for t, side in zip(tokens, sides, strict=True)]
    state = load(grid, grid, [*leading, *blocks])
    listed, whole = (apply("ge", state, number(least)) for least in (PARTIAL, WHOLE))
    return apply("bitwise_or", whole, apply("bitwise_and", listed, mask))


def _is_small(node: Node) -> bool:
    """Whether a node's values on the partial blocks take little enough memory to keep between calls."""
    return node.dtype == torch.bool or not {"query", "key"} <= node.inputs


def _evaluate_once(mask: Node, blocks: Tensor, sides: Sides) -> tuple[Tensor, Tensor]:
    """Evaluates the blocks. Returns each block's index among the distinct masks, and those masks."""
    numbers, masks, so_far = [], [], 0
    for count, places in pieces(blocks, sides):
        own_numbers, own_masks = _distinct(*evaluate([mask], places, blocks.device, ()))
        numbers.append(own_numbers.expand(count) + so_far)
        masks.append(own_masks)
        so_far += len(own_masks)
    if len(masks) == 1:
        return numbers[0], masks[0]
    renumbered, distinct = _distinct(torch.cat(masks))
    return renumbered[torch.cat(numbers)], distinct


def _distinct(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Each mask's index among the distinct ones, and those. Masks with equal hashes are compared in full."""
    flat, own = masks.flatten(1).contiguous(), torch.arange(len(masks), device=masks.device)
    words = flat.view(torch.int64 if flat.shape[1] % 8 == 0 else torch.uint8).long()
    weights = torch.arange(1, 2 * words.shape[1], 2, device=masks.device) ** 3
    _, groups = ((words ^ (words >> 31)) * weights).sum(1).unique(return_inverse=True)
    twins = torch.zeros_like(own).scatter_reduce_(0, groups, own, "amin", include_self=False)[groups]
    kept, numbers = torch.where((words == words[twins]).all(1), twins, own).unique(return_inverse=True)
    return numbers, masks[kept]


def _full_size(masks: Tensor) -> Tensor:
    """Pads or broadcasts masks to 128 by 128. A short sequence or an unused index makes them smaller."""
    masks = masks[:, 0]
    rows, columns = (0 if size == 1 else BLOCK - size for size in masks.shape[1:])
    masks = torch.nn.functional.pad(masks, (0, columns, 0, rows)) if rows or columns else masks
    return masks.expand(-1, BLOCK, BLOCK)


def _to_arguments(states: Tensor, mask_indices: Tensor | None = None) -> dict[str, Tensor]:
    """`block_indices` and `block_mask_indices` for a grid. -1 marks an unused slot or a whole block."""
    if mask_indices is not None:
        states, mask_indices = torch.broadcast_tensors(
            states, torch.where(states == PARTIAL, mask_indices, -1)
        )
    counts, columns = to_lists(states != HIDDEN)
    columns = columns[..., : max(int(counts.max()), 1)]
    unused = torch.arange(columns.shape[-1], device=states.device) >= counts[..., None]
    arguments = {"block_indices": columns.masked_fill(unused, -1)}
    if mask_indices is not None:
        arguments["block_mask_indices"] = mask_indices.gather(-1, columns.long()).masked_fill_(unused, -1)
    return arguments
