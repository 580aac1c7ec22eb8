"""SGLang's batches as steps. It imports no SGLang, so it can be tested where there is none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from regard._engines.steps import Step


@dataclass
class Metadata:
    step: Step
    windowed: Step
    """For sliding-window layers, if they have their own pool and so their own table. Otherwise `step`."""


@dataclass
class Batches:
    """Makes each `ForwardBatch`'s metadata, and keeps the tensors that captured graphs read."""

    req_to_token: Tensor
    """[requests, positions], each token's slot."""
    page_size: int
    to_windowed: Callable[[Tensor], Tensor] | None = None
    """Gives the same tokens' slots in the pool of the windowed layers."""
    trees: bool = False
    """Whether drafts may branch."""
    full_masks: bool = True
    """Whether the rows of a tree's mask also span the request's cache."""
    _captured: dict[tuple[int, int | None], Metadata] = field(default_factory=dict)
    _tables: Tensor | None = None

    def eager(self, batch: Any) -> Metadata:
        width, rows = _uniform_width(batch), batch.batch_size
        pages = self._pages_in_use(batch)
        tables = self.req_to_token.new_empty(1 if self.to_windowed is None else 2, rows, pages)
        metadata = self._allocate(batch, tables, width or max(batch.extend_seq_lens_cpu, default=0))
        self._fill(metadata, batch, pages)
        return metadata

    def for_graph(self, batch: Any, capturing: bool) -> Metadata:
        """The same tensors for every batch of one shape, with this batch's values."""
        width, rows = _uniform_width(batch), batch.batch_size
        if capturing and (rows, width) not in self._captured:
            # Graphs run one at a time, and the largest is captured first, so they share their tables.
            if self._tables is None or self._tables.shape[1] < rows:
                pages = self._pages_for(self.req_to_token.shape[1])
                self._tables = self.req_to_token.new_zeros(1 if self.to_windowed is None else 2, rows, pages)
            self._captured[rows, width] = self._allocate(batch, self._tables[:, :rows], width)
        metadata = self._captured[rows, width]
        self._fill(metadata, batch, self._pages_in_use(batch))
        return metadata

    def read_trees(self, step: Step, masks: Tensor | None) -> None:
        """Fills `draft_mask`. SGLang concatenates the requests' masks, whose last columns are the drafts'."""
        if step.draft_mask is None:
            return
        if masks is None or not masks.numel():
            step.draft_mask.fill_(True)
            return
        drafts = torch.arange(step.draft_mask.shape[1], device=masks.device)
        columns = step.lengths.long() if self.full_masks else torch.full_like(step.lengths, len(drafts))
        row_ends = len(drafts) * (columns.cumsum(0) - columns)[:, None] + (drafts + 1) * columns[:, None]
        places = row_ends[:, :, None] - len(drafts) + drafts
        step.draft_mask.copy_(masks.flatten()[places.clamp(max=masks.numel() - 1)])  # padding has no mask

    def _allocate(self, batch: Any, tables: Tensor, longest: int | None) -> Metadata:
        rows, width = batch.batch_size, _uniform_width(batch)
        starts = torch.arange(
            0, (rows + 1) * (width or 1), width or 1, dtype=torch.int32, device=tables.device
        )
        lengths, mask = starts.new_empty(rows), None
        if self.trees and batch.forward_mode.is_target_verify():
            mask = starts.new_empty(rows, width or 0, width or 0, dtype=torch.bool)
        steps = [Step(starts, lengths, table, longest, mask) for table in tables]
        return Metadata(steps[0], steps[-1])

    def _fill(self, metadata: Metadata, batch: Any, pages: int) -> None:
        step, rows = metadata.step, batch.batch_size
        torch.add(batch.seq_lens[:rows], _uncounted(batch), out=step.lengths)
        if _uniform_width(batch) is None:
            step.starts.copy_(F.pad(batch.extend_seq_lens[:rows].cumsum(0), (1, 0)))
        slots = self.req_to_token[batch.req_pool_indices[:rows], : pages * self.page_size : self.page_size]
        step.table[:, :pages] = self._page_of(slots)
        if self.to_windowed is not None:
            metadata.windowed.table[:, :pages] = self._page_of(self.to_windowed(slots))
        if step.draft_mask is not None:
            self.read_trees(step, batch.spec_info.custom_mask)

    def _pages_in_use(self, batch: Any) -> int:
        """The pages of the longest request. Copying the whole table at each step would be slow."""
        tokens = self.req_to_token.shape[1]
        if batch.seq_lens_cpu is not None and batch.batch_size:
            tokens = min(tokens, int(batch.seq_lens_cpu[: batch.batch_size].max()) + _uncounted(batch))
        return self._pages_for(tokens)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _page_of(self, slots: Tensor) -> Tensor:
        return slots if self.page_size == 1 else slots // self.page_size


def _uniform_width(batch: Any) -> int | None:
    """Each request's new tokens, or None where they differ."""
    mode = batch.forward_mode
    if mode.is_decode_or_idle():
        return 1
    if mode.is_target_verify():
        if getattr(batch.spec_info, "ragged_verify_layout", None) is not None:
            raise NotImplementedError("regard does not take a ragged_verify_layout")
        return int(batch.spec_info.draft_token_num)
    if mode.is_extend_or_draft_extend_or_mixed():
        return None
    raise NotImplementedError(f"regard does not take the forward mode {mode.name}")


def _uncounted(batch: Any) -> int:
    """The tokens that `seq_lens` leaves out. SGLang counts new tokens there, but not drafts."""
    return int(batch.spec_info.draft_token_num) if batch.forward_mode.is_target_verify() else 0
