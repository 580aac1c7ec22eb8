"""The zigzag split: of 2n equal chunks, rank r holds chunk r and then chunk 2n - 1 - r.

An early chunk sees few keys and a late one many, so under a causal mask all ranks have the same work.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from regard._arguments import ARGUMENTS
from regard._shapes import axes_of
from regard.distributed._agreement import agreeing, place_in

# The sequence lengths that `shard` has seen, by (tokens in a shard, ranks). `attention` uses them to detect
# padding. A mark on the tensors would not survive the layers between the two calls.
_lengths_cut: dict[tuple[int, int], set[int]] = {}


class Split(NamedTuple):
    """A sequence of `length` tokens, padded to 2 * `ranks` chunks of `chunk` tokens each."""

    ranks: int
    chunk: int
    length: int

    @classmethod
    def of_shards(cls, name: str, tokens: int, ranks: int, length: int | None) -> "Split":
        if tokens % 2:
            raise ValueError(f"{name} has {tokens} tokens; a shard, as `shard` cuts it, has an even number")
        length = tokens * ranks if length is None else length
        if not isinstance(length, Integral):
            raise TypeError(f"length is {length!r}; it must be a Python integer")
        if not 0 <= length <= tokens * ranks:
            raise ValueError(f"length is {length}; it must be from 0 to the shards' {tokens * ranks} tokens")
        return cls(ranks, tokens // 2, int(length))

    def chunks_of(self, rank: int) -> tuple[int, int]:
        return rank, 2 * self.ranks - 1 - rank

    def tokens_in(self, chunk: int) -> range:
        """The chunk's real tokens, numbered in the whole sequence."""
        return range(chunk * self.chunk, min((chunk + 1) * self.chunk, self.length))

    def in_shard(self, tokens: range) -> tuple[int, int]:
        """Where some tokens of one chunk start in their rank's shard, and how many they are."""
        chunk, offset = divmod(tokens.start, self.chunk)
        return offset + (self.chunk if chunk >= self.ranks else 0), len(tokens)

    def deal(self, whole: Tensor, dim: int, padding: float = 0) -> list[Tensor]:
        """The chunks, in the order in which the ranks hold them."""
        shape = list(whole.shape)
        shape[dim] = 2 * self.ranks * self.chunk - self.length
        padded = torch.cat([whole, whole.new_full(shape, padding)], dim) if shape[dim] else whole
        chunks = padded.split([self.chunk] * 2 * self.ranks, dim)
        return [chunks[chunk] for rank in range(self.ranks) for chunk in self.chunks_of(rank)]

    def collect(self, dealt: Sequence[Tensor], dim: int) -> Tensor:
        """The inverse of `deal`."""
        return torch.cat([*dealt[::2], *reversed(dealt[1::2])], dim).narrow(dim, 0, self.length)

    def gather(self, own: Tensor, dim: int, group: ProcessGroup | None) -> Tensor:
        """The whole sequence, from every rank's shard."""
        sent = own.detach().contiguous()
        shards = [torch.empty_like(sent) for _ in range(self.ranks)]
        dist.all_gather(list(map(sendable, shards)), sendable(sent), group)
        shards[dist.get_rank(group)] = own
        return self.collect([chunk for part in shards for chunk in part.split([self.chunk] * 2, dim)], dim)


def sendable(tensor: Tensor) -> Tensor:
    """A view that collectives take, since gloo knows no 8-bit float."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def token_axis(name: str, layout: str) -> int | None:
    """The axis along which a tensor is cut into shards, or None if every rank has it whole."""
    if ARGUMENTS[name].form == "broadcast":
        return None
    return next((axis for axis, role in enumerate(axes_of(name, layout)) if role in "ij"), None)


def require_hidden_padding(split: Split, segment_ids: Tensor | None, causal: bool) -> None:
    """Refuses a call with no `length` if a query might see padding. `segment_ids` covers all keys."""
    lengths = _lengths_cut.get((2 * split.chunk, split.ranks))
    if lengths is None:
        hidden = causal or segment_ids is not None
        cause = f"this process did not cut these shards, whose {split.length} tokens may end in padding"
    else:
        length = min(lengths) if segment_ids is None else max(lengths)
        hidden = length == split.length or (segment_ids is not None and not segment_ids[:, length:].any())
        cause = f"`shard` has padded {length} tokens to these shards' {split.length}"
    if not hidden:
        raise ValueError(
            f"length is None, but {cause}; give the sequence's real length, so that no query sees the padding"
        )


def shard(tensor: Tensor, dim: int = 1, *, group: ProcessGroup | None = None) -> Tensor:
    """This rank's part of a tensor that holds a whole sequence along `dim`. It does not communicate.

    The sequence is padded with zeros to a multiple of twice the number of ranks. Give its real length to
    `attention` and `unshard`.
    """
    rank, ranks = place_in(group)
    length = tensor.size(dim)
    chunk = -(-length // (2 * ranks))
    _lengths_cut.setdefault((2 * chunk, ranks), set()).add(length)
    dealt = Split(ranks, chunk, length).deal(tensor, dim)
    return torch.cat(dealt[2 * rank : 2 * rank + 2], dim)


def unshard(
    tensor: Tensor, dim: int = 1, *, length: int | None = None, group: ProcessGroup | None = None
) -> Tensor:
    """The first `length` tokens of the whole sequence, on every rank. All ranks must call it.

    Its gradient flows to this rank's shard alone, which is right where all ranks compute the same loss.
    """
    _, ranks = place_in(group)
    with agreeing(group) as arguments:
        if not -tensor.dim() <= dim < tensor.dim():
            raise ValueError(f"dim is {dim}, but tensor has {tensor.dim()} axes")
        split = Split.of_shards("tensor", tensor.size(dim), ranks, length)
        arguments.update(tensor=tensor.detach(), dim=dim % tensor.dim(), length=split.length)
    return split.gather(tensor, dim, group)
