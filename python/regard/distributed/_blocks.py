"""Which blocks of the score matrix a rank computes, and each block as a call of its own."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from regard._arguments import Options
from regard._shapes import axes_of
from regard.distributed._split import Split, token_axis
from regard.torch._launch import Tensors

_GRAIN = 128  # blocks are trimmed by multiples of this, which keeps tiles and dropout's cells whole


class Block(NamedTuple):
    """A rectangle of the score matrix. Its tokens are numbered in the whole sequence."""

    queries: range
    keys: range

    @property
    def diagonal(self) -> bool:
        """Whether the queries are also the keys. Every query is in exactly one such block."""
        return self.queries == self.keys

    def dropout_origin(self, options: Options) -> tuple[int, ...]:
        return *options["dropout_origin"][:2], self.queries[0], self.keys[0]


class Blocks:
    """The ring's blocks for tokens in their natural order. `segment_ids` covers the whole sequence."""

    def __init__(self, split: Split, options: Options, segment_ids: Tensor | None) -> None:
        self.split, self.options, self._segment_ids = split, options, segment_ids
        self._documents = None if segment_ids is None else _number_documents(segment_ids.cpu())
        left, right = options["window_left"], 0 if options["causal"] else options["window_right"]
        self._left, self._right = (split.length if side is None else side for side in (left, right))

    def between(self, rank: int, source: int) -> Iterator[Block]:
        """The blocks of `rank`'s queries against `source`'s keys, trimmed of what is sure to be hidden."""
        for chunks in product(self.split.chunks_of(rank), self.split.chunks_of(source)):
            queries, keys = map(self.split.tokens_in, chunks)
            if queries and (keys := _trimmed(keys, self._reach(queries, self._left, self._right))):
                yield Block(_trimmed(queries, self._reach(keys, self._right, self._left)), keys)

    def part(self, block: Block, name: str, tensor: Tensor) -> Tensor:
        """What a block reads or writes of a tensor."""
        if name in ("mask", "bias", "dbias"):  # [b, h, this rank's queries or 1, all keys]
            rows = tensor if tensor.shape[2] == 1 else tensor.narrow(2, *self.split.in_shard(block.queries))
            return rows.narrow(3, block.keys.start, len(block.keys))
        layout = self.options["layout"]
        if (axis := token_axis(name, layout)) is None:
            return tensor
        tokens = block.keys if "j" in axes_of(name, layout) else block.queries
        return tensor.narrow(axis, *self.split.in_shard(tokens))

    def call(self, block: Block, parts: Tensors) -> tuple[Options, Tensors]:
        """A block's options, and its inputs: `parts`, with its segments."""
        queries, keys = block
        left = self._left if queries[-1] - keys[0] > self._left else None
        right = self._right if keys[-1] - queries[0] > self._right else None
        options = self.options | {
            "causal": False,
            "window_left": left,
            "window_right": right,
            "shift": queries[0] - keys[0] if self._segment_ids is None else 0,
            "dropout_origin": block.dropout_origin(self.options),
        }
        inputs = dict(parts)
        if self._segment_ids is not None:
            # Off the diagonal a document's start is not in the block, so positions are spelled out.
            positioned = not block.diagonal and ((left, right) != (None, None) or "alibi_slopes" in inputs)
            for side, tokens in (("q", queries), ("kv", keys)):
                ids = inputs[f"segment_ids_{side}"] = self._segment_ids[:, tokens.start : tokens.stop]
                if positioned:
                    positions = torch.arange(tokens.start, tokens.stop, device=ids.device)
                    inputs[f"segment_pos_{side}"] = positions.expand_as(ids)
        return options, inputs

    def _reach(self, tokens: range, before: int, after: int) -> range:
        """The tokens that are near enough to one of these, and in a document with one of them."""
        start, stop = tokens.start - before, tokens.stop + after
        if (documents := self._documents) is not None and len(documents):
            start = max(start, int(torch.searchsorted(documents, documents[:, [tokens[0]]]).min()))
            stop = min(stop, int(torch.searchsorted(documents, documents[:, [tokens[-1]]], right=True).max()))
        return range(start, stop)


def _trimmed(tokens: range, reach: range) -> range:
    start, stop = max(reach.start - tokens.start, 0), min(reach.stop - tokens.start, len(tokens))
    return tokens[start - start % _GRAIN : stop + -stop % _GRAIN] if start < stop else range(0)


def _number_documents(ids: Tensor) -> Tensor:
    """Numbers the documents of each row in rising order. Every token of padding counts as a document."""
    starts = (ids != torch.nn.functional.pad(ids, (1, 0))[:, :-1]) | (ids == 0)
    for row, begun in enumerate(starts & (ids != 0)):
        values, runs = ids[row, begun].unique(return_counts=True)
        if (runs > 1).any():
            raise ValueError(
                f"segment_ids_q has id {int(values[runs > 1][0])} in several runs of row {row}; "
                "strategy 'ring' needs each document in one"
            )
    return starts.cumsum(1)
