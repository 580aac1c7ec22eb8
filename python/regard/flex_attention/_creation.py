"""`create_block_mask`, without the dense mask."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from regard.flex_attention._evaluation import Sizes, evaluate
from regard.flex_attention._grids import (
    BLOCK,
    PARTIAL,
    WHOLE,
    estimate,
    pieces,
    read_mask,
    regrid,
    sides_of,
    states_of,
    to_lists,
)
from regard.flex_attention._private import add_dq_write_order, is_traced
from regard.flex_attention._symbols import Trace, on_device
from regard.flex_attention._tracing import trace_mask, with_tracing


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,  # noqa: N803
    H: int | None,  # noqa: N803
    Q_LEN: int,  # noqa: N803
    KV_LEN: int,  # noqa: N803
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = BLOCK,  # noqa: N803
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """The `BlockMask` that PyTorch's function of this name gives, in time and memory that follow the blocks.

    Args:
        mask_mod: `(b, h, q_idx, kv_idx)`, true where the key is visible.
        B, H: the batch entries and heads to make lists for. With None, those of the first serve all.
        Q_LEN, KV_LEN: the numbers of queries and keys.
        device: by default the accelerator, or else the CPU.
        BLOCK_SIZE: of both sides, or of queries and keys. Multiples of 128 suit Regard's kernels best.
        _compile: asks PyTorch to spare the dense mask, which this always does.
        separate_full_blocks: whether whole blocks get lists of their own.
        compute_dq_write_order, dq_kv_order: add what PyTorch's deterministic kernels need. Regard's do not.
    """
    sizes = [1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN]
    block_size = tuple(BLOCK_SIZE) if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE, BLOCK_SIZE)
    for name, size in zip(("B", "H", "Q_LEN", "KV_LEN"), sizes, strict=True):
        if isinstance(size, float) or size < 0:
            raise ValueError(f"{name} is {size}; it must be an integer, and not negative")
    if len(block_size) != 2 or min(block_size) < 1:
        raise ValueError(f"BLOCK_SIZE is {BLOCK_SIZE}; it must be a positive integer, or two")
    if not isinstance(dq_kv_order, bool):
        raise ValueError("dq_kv_order must be a bool when using create_block_mask")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    anchor = torch.empty(0, device=device)  # resolves "cuda" to a device with an index
    make = torch.ops.regard.flex_block_lists if is_traced(anchor) else _block_lists

    def make_lists() -> list[Tensor]:
        trace = trace_mask(mask_mod, anchor.device)
        return make(anchor, *trace, sizes, block_size, separate_full_blocks)

    lists = with_tracing(make_lists)
    kv, q, full_kv, full_q = lists[:2], lists[2:4], lists[4:6] or (None, None), lists[6:] or (None, None)
    block_mask = BlockMask((Q_LEN, KV_LEN), *kv, *full_kv, *q, *full_q, block_size, mask_mod)  # type: ignore[call-arg,arg-type]
    block_mask.has_own_lists = True  # type: ignore[attr-defined]  # see `Lists.are_own`
    if compute_dq_write_order:
        add_dq_write_order(block_mask, dq_kv_order)
    return block_mask


def _block_lists(
    anchor: Tensor,
    text: str,
    integers: Sequence[int],
    reals: Sequence[float],
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    block_size: Sequence[int],
    separate_full_blocks: bool,
) -> list[Tensor]:
    """The eight tensors of a `BlockMask`, or the first four without `separate_full_blocks`.

    They are the counts and indices of each row of blocks, then of each column: first for the partial blocks,
    and then for the whole ones. `anchor` is an empty tensor that gives the operator its device.
    """
    trace = on_device(Trace(text, integers, reals, tensors), anchor.device)
    grid = _grid(trace, Sizes(*sizes), block_size, anchor.device)
    lists: list[Tensor] = []
    with torch.inference_mode(False):  # inference tensors have no version counter, which `_masks` reads
        for chosen in (grid == PARTIAL, grid == WHOLE) if separate_full_blocks else (grid >= PARTIAL,):
            for each in (*to_lists(chosen), *to_lists(chosen.mT.contiguous())):
                lists.append(each.expand(*sizes[:2], *each.shape[2:]).contiguous())  # noqa: PERF401
    return lists


def _grid(trace: Trace, sizes: Sizes, block_size: Sequence[int], device: torch.device) -> Tensor:
    """The exact state of each block. Only the blocks that interval arithmetic leaves open are evaluated."""
    sides = sides_of(sizes, block_size)
    if 0 in sizes:
        return torch.zeros(1, 1, *(side.blocks for side in sides), dtype=torch.uint8, device=device)
    mask = read_mask(trace)
    # Large blocks are split into blocks of 128, whose bounds are tighter.
    fine = sides_of(sizes, [size if size % BLOCK else BLOCK for size in block_size])
    grid = estimate(mask, sizes, fine, device, trace.tensors)
    unsettled = (grid == PARTIAL).nonzero()
    if len(unsettled):
        states = [
            states_of(*evaluate([mask], places, device, trace.tensors)).expand(count)
            for count, places in pieces(unsettled, fine)
        ]
        grid[unsettled.unbind(1)] = torch.cat(states)
    if fine != sides:
        least, most = regrid(grid, fine, sides)
        grid = torch.where(least == most, most, PARTIAL)
    for axis, side in zip((2, 3), sides, strict=True):
        if side.length % side.block:  # PyTorch counts what lies past the end as hidden
            grid.select(axis, -1).clamp_(max=PARTIAL)
    return grid


def _fake_block_lists(anchor: Tensor, *arguments: Any) -> list[Tensor]:
    *_, sizes, block_size, separate_full_blocks = arguments
    rows, columns = (side.blocks for side in sides_of(Sizes(*sizes), block_size))
    shapes = [(rows,), (rows, columns), (columns,), (columns, rows)] * (1 + separate_full_blocks)
    return [anchor.new_empty((*sizes[:2], *shape), dtype=torch.int32) for shape in shapes]


torch.library.custom_op(
    "regard::flex_block_lists", _block_lists, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
).register_fake(_fake_block_lists)
