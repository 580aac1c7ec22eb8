"""The ring's blocks for tokens that lie in any order, and carry their segments and positions."""

from collections.abc import Iterator

import torch
from torch import Tensor

from regard._arguments import Options
from regard.distributed._blocks import Block
from regard.distributed._split import Split
from regard.torch._launch import Tensors


class ScatteredBlocks:
    """Each pair of shards is one block, whose kernel skips what is hidden. So the host reads no tensor.

    `segments` holds the whole sequence's ids and positions. Blocks number the tokens shard by shard.
    """

    def __init__(self, split: Split, options: Options, segments: Tensors) -> None:
        self.options, self._tokens = options, 2 * split.chunk
        self._segments = {name: torch.cat(split.deal(whole, 1), 1) for name, whole in segments.items()}

    def between(self, rank: int, source: int) -> Iterator[Block]:
        yield Block(*(range(n * self._tokens, (n + 1) * self._tokens) for n in (rank, source)))

    def part(self, block: Block, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def call(self, block: Block, parts: Tensors) -> tuple[Options, Tensors]:
        inputs = dict(parts)
        for name, dealt in self._segments.items():
            tokens = block.queries if name.endswith("_q") else block.keys
            inputs[name] = dealt[:, tokens.start : tokens.stop]
        return self.options | {"dropout_origin": block.dropout_origin(self.options)}, inputs
