"""A key-value cache in each of FlashAttention's forms, as pages. It waits for a GPU only if asked to."""

from typing import NamedTuple

import torch
from torch import Tensor

from regard._options import environment_flag


def require_within(name: str, values: Tensor, low: int, high: int, why: str) -> None:
    """Checks on the CPU and with REGARD_CHECK, as the library does. Otherwise the caller clamps."""
    if torch.compiler.is_compiling() or not (values.is_cpu or environment_flag(b"REGARD_CHECK")):
        return
    if values.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    outside = values[(values < low) | (values > high)]
    if len(outside):
        raise ValueError(f"{name} holds {int(outside[0])}; it must be from {low} to {high}, {why}")


class Cache(NamedTuple):
    k: Tensor
    """[pages, page size, heads, dim]"""
    v: Tensor
    table: Tensor | None
    """[batch, pages]. Without it, sequence n has page n alone."""

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def append(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        """Writes [batch, tokens, heads, dim] at `positions`. A token that has no place is left out."""
        self._check_new("k", k, self.k, positions)
        self._check_new("v", v, self.v, positions)
        require_within(
            "cache_seqlens", positions[:, :1], 0, self.capacity - k.shape[1], "to leave room for k"
        )
        if positions.numel() == 0 or self.capacity == 0 or len(self.k) == 0:
            return
        inside = positions.clamp(0, self.capacity - 1)
        (pages, rows), valid = self._locate(inside), inside == positions
        if self.table is not None:
            last = len(self.k) - 1
            require_within("block_table or cache_batch_idx", pages, 0, last, "the last in k_cache")
            named, pages = pages, pages.clamp(0, last)
            valid &= pages == named

        # Leaving writes out would need the host. So a bad one stores what is there already, or where that
        # could undo a good one, repeats a good one.
        if self.table is not None or positions.shape[1] > 1:
            valid = valid.flatten()
            source = torch.where(valid, torch.arange(len(valid), device=valid.device), valid.byte().argmax())
            pages, rows, k, v = (tensor.flatten(0, 1)[source] for tensor in (pages, rows, k, v))
            valid = valid.any()
        for cache, new in ((self.k, k), (self.v, v)):
            cache[pages, rows] = torch.where(valid[..., None, None], new, cache[pages, rows])

    def starting_at(self, first: Tensor) -> "Cache":
        """The same memory as pages of one token, with each sequence's tokens before `first` left out."""
        positions = first[:, None] + torch.arange(self.capacity, device=first.device)
        pages, rows = self._locate(positions.clamp(0, self.capacity - 1))
        return Cache(
            self.k.flatten(0, 1)[:, None], self.v.flatten(0, 1)[:, None], pages * self.k.shape[1] + rows
        )

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self.table is None:
            sequences = torch.arange(len(positions), device=positions.device)
            return sequences[:, None].expand_as(positions), positions
        page_size = self.k.shape[1]
        return self.table.gather(1, positions // page_size).long(), positions % page_size

    @staticmethod
    def _check_new(name: str, new: Tensor, cache: Tensor, positions: Tensor) -> None:
        if new.dtype != cache.dtype:
            raise TypeError(f"{name} has type {new.dtype}; it must be {cache.dtype}, as {name}_cache is")
        expected = [*positions.shape, *cache.shape[2:]]
        if list(new.shape) != expected:
            raise ValueError(f"{name} has shape {list(new.shape)}; it must be {expected}")
