"""A key-value cache in each of FlashAttention's forms, as pages. It waits for a GPU only if asked to."""

from typing import NamedTuple

import torch
from torch import Tensor

from regard._options import environment_flag


def require_within(name: str, values: Tensor, low: int, high: int, why: str) -> None:
    """Checks on the CPU and with REGARD_CHECK, as the library does. Otherwise the caller clamps."""
    if torch.compiler.is_compiling() or not (values.is_cpu or environment_flag("REGARD_CHECK")):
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
        named, rows = self._locate(inside)
        require_within("block_table or cache_batch_idx", named, 0, len(self.k) - 1, "the last in k_cache")
        pages = named.clamp(0, len(self.k) - 1)
        valid = ((inside == positions) & (pages == named)).flatten()

        # Leaving writes out would need the host. So each bad one repeats a good one, or if there is none,
        # stores what is there already.
        source = torch.where(valid, torch.arange(len(valid), device=valid.device), valid.byte().argmax())
        slots = (pages.flatten()[source], rows.flatten()[source])
        any_valid = valid.any()
        for cache, new in ((self.k, k), (self.v, v)):
            cache[slots] = torch.where(any_valid, new.flatten(0, 1)[source], cache[slots])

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
