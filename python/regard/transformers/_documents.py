"""Finds the documents that are packed into a batch's rows."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from regard.torch._private import assert_async


class Documents:
    """`ids`, [batch, tokens], numbers each token's document, and never falls along a row."""

    def __init__(self, ids: Tensor, several: Tensor) -> None:
        self.ids = ids
        self.several: Tensor | bool = several  # whether any row has more than one; a bool once it is read
        self.kept_apart = False  # whether a mask has taken them into account

    def refuse(self, reason: str, where: Tensor | bool = True) -> None:
        """Raises if any row has several documents and `where` holds."""
        refuse_where(self.several & where, reason)


def refuse_where(faulty: Tensor | bool, reason: str) -> None:
    """Raises if `faulty`. While a compiler traces, this becomes an assertion in the graph."""
    message = f'attn_implementation="regard" cannot keep these packed documents apart: {reason}'
    if isinstance(faulty, Tensor) and is_tracing(faulty):
        assert_async(~faulty, message)
    elif faulty:
        raise ValueError(message)


def from_positions(positions: Tensor, real: Tensor | None, batch: int) -> Documents:
    """A document starts at a row's smallest position, and where positions fall. Padding starts none.

    Positions with several axes, [axes, batch, tokens], may fall within a document, as they do in a video.
    """
    if real is not None:
        positions = torch.where(real, positions, positions.max() + 1)
    starts = positions == positions.amin(-1, keepdim=True)
    if positions.ndim == 3:
        starts = starts.all(0)
    else:
        falls = positions.diff() < 0
        starts = starts | F.pad(falls if real is None else falls & real[:, :-1], (1, 0))
    if real is not None:
        starts = starts & real
    ids = starts.cumsum(-1).expand(batch, -1)
    first = ids[:, :1] if real is None else ids.gather(1, real.byte().argmax(1, keepdim=True))
    return Documents(ids, (ids[:, -1:] > first).any())


def from_offsets(offsets: Tensor, batch: int, length: int, device: torch.device) -> Documents:
    """Offsets count through the rows of the batch. What follows the last is one more document."""
    tokens = torch.arange(batch * length, device=device)
    ids = torch.searchsorted(offsets.to(device).contiguous(), tokens, right=True).view(batch, length)
    return Documents(ids, (ids[:, -1] > ids[:, 0]).any())


def chunks(documents: Tensor, size: int) -> Tensor:
    """Cuts each document into chunks of `size` tokens, which then count as documents."""
    documents = documents.contiguous()
    places = torch.arange(documents.shape[1], device=documents.device) - torch.searchsorted(
        documents, documents
    )
    return (places % size == 0).cumsum(1)
