"""A key-value cache in each of FlashAttention's forms, as pages."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cache(NamedTuple):
    """A dense cache counts as one page for each entry."""

    k: Tensor
    """[pages, page size, heads, dim]"""
    v: Tensor
    table: Tensor | None
    """[batch, pages]. Without it, sequence n has page n alone."""

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    @property
    def pages(self) -> Tensor:
        """The page table, which is made up if the cache has none."""
        return torch.arange(len(self.k), device=self.k.device)[:, None] if self.table is None else self.table

    def starting_at(self, first: Tensor) -> "Cache":
        """The same memory as pages of one token, with each sequence's tokens before `first` left out."""
        size = self.k.shape[1]
        positions = (first[:, None] + torch.arange(self.capacity, device=first.device)).clamp(
            0, self.capacity - 1
        )
        pages = self.pages.gather(1, positions // size).long()
        # The clamp keeps a bad page number out of range, and keeps the product from overflowing into range.
        table = pages.clamp(-1, len(self.k)) * size + positions % size
        return Cache(self.k.flatten(0, 1)[:, None], self.v.flatten(0, 1)[:, None], table)
