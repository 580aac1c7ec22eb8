"""A key-value cache in each of FlashAttention's forms, as pages."""

from typing import NamedTuple

import torch
from torch import Tensor

from regard.flash_attn._ranges import within


class Cache(NamedTuple):
    k: Tensor
    """[pages, page size, heads, dim]"""
    v: Tensor
    table: Tensor | None
    """[batch, pages]. Without it, sequence n has page n alone."""

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def append(self, k: Tensor, v: Tensor, positions: Tensor, valid: Tensor) -> None:
        """Writes [batch, tokens, heads, dim] at `positions`, but only for the `valid` sequences."""
        if positions.numel() == 0 or len(self.k) == 0:
            return
        pages, rows = self._locate(positions)
        valid = valid[:, None].expand_as(pages)
        if self.table is not None:
            last = len(self.k) - 1
            valid = valid & within("block_table", pages, last, "the last block of k_cache")
            pages = pages.clamp(0, last)
            # Only the host could leave a write out. So each bad one repeats a good one, where there is any.
            valid = valid.flatten()
            source = torch.where(valid, torch.arange(len(valid), device=valid.device), valid.byte().argmax())
            pages, rows, k, v = (tensor.flatten(0, 1)[source] for tensor in (pages, rows, k, v))
            valid = valid.any()
        for cache, new in ((self.k, k), (self.v, v)):  # a write that is still bad stores what was there
            cache[pages, rows] = torch.where(valid[..., None, None], new, cache[pages, rows])

    def starting_at(self, first: Tensor) -> "Cache":
        """The same memory as pages of one token, with each sequence's tokens before `first` left out."""
        positions = first[:, None] + torch.arange(self.capacity, device=first.device)
        pages, rows = self._locate(positions.clamp(0, self.capacity - 1))
        table = pages.clamp(-1, len(self.k)) * self.k.shape[1] + rows  # a bad page stays bad, and cannot wrap
        return Cache(self.k.flatten(0, 1)[:, None], self.v.flatten(0, 1)[:, None], table)

    def check_new(self, k: Tensor, v: Tensor, batch: int) -> None:
        for name, new, cache in (("k", k, self.k), ("v", v, self.v)):
            if new.dtype != cache.dtype:
                raise TypeError(f"{name} has type {new.dtype}; it must be {cache.dtype}, as {name}_cache is")
            expected = [batch, *k.shape[1:2], *cache.shape[2:]]
            if list(new.shape) != expected:
                raise ValueError(f"{name} has shape {list(new.shape)}; it must be {expected}")
            if new.device != cache.device:
                raise ValueError(
                    f"{name} is on {new.device}; it must be on {cache.device}, as {name}_cache is"
                )
        if k.shape[1] > self.capacity:
            raise ValueError(f"k has {k.shape[1]} tokens, but the cache holds only {self.capacity}")

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self.table is None:
            sequences = torch.arange(len(positions), device=positions.device)
            return sequences[:, None].expand_as(positions), positions
        page_size = self.k.shape[1]
        return self.table.gather(1, positions // page_size).long(), positions % page_size
