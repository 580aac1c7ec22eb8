"""One step of continuous batching, on the pages of transformers' cache.

transformers 5.17 keeps them in a tensor for each layer of a group, and later releases in one for all.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from regard.torch import WorkList, attention
from regard.transformers._probe import refuse

PURPOSE = "continuous batching"

_LEAST_ROOM = 4096  # tokens that the narrowest page table covers. Each width needs its own CUDA graph


def window_of(config: PreTrainedConfig, layer: int) -> tuple[int, int] | None:
    """The layer's `window`, by the rule with which transformers decides that a layer's cache slides."""
    size, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    return (size - 1, 0) if size and (kinds is None or kinds[layer] == "sliding_attention") else None


def with_longer_ring(config: PreTrainedConfig, settings: Any) -> PreTrainedConfig:
    """A copy of `config` whose `sliding_window` makes transformers allocate a longer ring buffer.

    Its own ring is one window long, so a step's new keys would overwrite keys that the step still reads. This
    one is a whole number of pages that hold a window and a step. A page table then just repeats the ring's
    pages.
    """
    if not getattr(config, "sliding_window", None):
        return config
    page = settings.page_size if hasattr(settings, "page_size") else settings.block_size
    config = copy.copy(config)
    config.sliding_window = -(-(config.sliding_window + settings.max_batch_tokens) // page) * page
    return config


class _Group(NamedTuple):
    """Layers that share one page table."""

    blocks: dict[str, list[int]]  # by request id
    pages_in_block: int
    page_size: int


def _groups(cache: Any) -> list[_Group]:
    if hasattr(cache, "group_cache_managers"):
        return [_Group(group.block_table, 1, cache.block_size) for group in cache.group_cache_managers]
    return [
        _Group(group.block_table, group.block_physical_stride // group.tokens_per_page, group.tokens_per_page)
        for group in cache.cache_allocators.values()
    ]


def _pages(cache: Any, layer: int) -> tuple[int, Sequence[Tensor]]:
    """A layer's group, and its keys and values as [pages, page size, heads, dim]."""
    if hasattr(cache, "group_cache_managers"):
        group, place = cache.layer_index_to_group_indices[layer]
        both = cache.key_cache[place], cache.value_cache[place]
        return group, [slots.unflatten(0, (-1, cache.block_size)) for slots in both]
    allocator = cache.layer_to_allocator[layer]
    return allocator.index, allocator._kv_page_views[layer]


def page_tables(cache: Any, requests: Sequence[Any], rows: int) -> tuple[Tensor, Tensor]:
    """The requests' lengths with this step's tokens, [rows], and their pages, [groups, rows, pages]."""
    groups, lengths = _groups(cache), np.zeros(rows, np.int32)
    lengths[: len(requests)] = [request.position_offset for request in requests]
    counts = (-(-lengths // groups[0].page_size)).tolist()
    widest = max(*counts, _LEAST_ROOM // groups[0].page_size)
    tables = np.zeros((len(groups), rows, 1 << (widest - 1).bit_length()), np.int32)
    for group, table in zip(groups, tables, strict=True):
        for request, count, row in zip(requests, counts, table, strict=False):
            blocks = group.blocks[request.request_id]
            row[:count] = blocks[:count] if count <= len(blocks) else np.resize(blocks, count)
        table *= group.pages_in_block
    return torch.from_numpy(lengths), torch.from_numpy(tables)


class Step:
    """Stands in for attention: it stores a layer's new keys and values, and attends to the pages in place."""

    def __init__(
        self,
        config: PreTrainedConfig,
        inputs: dict[str, Any],
        lengths: Tensor,
        tables: Tensor,
        decoding: bool,
    ) -> None:
        self.decoding = decoding
        self._config, self._cache, self._slots = config, inputs["cache"], inputs["write_index"]
        self._tables = tables
        self._options = {
            "layout": "thd",
            "causal": True,
            "cu_seqlens_q": inputs["cu_seq_lens_q"],
            "seqlens_kv": lengths,
            "max_seqlen_q": 1 if decoding else None,
            "work_list": WorkList(),
        }

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a graph cannot write to such views in place
    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        group, pages = _pages(self._cache, module.layer_idx)
        for new, cached in zip((k, v), pages, strict=True):
            _store(module, new[0].transpose(0, 1), cached.flatten(0, 1), self._slots[group])
        options |= self._options
        options["window"] = window_of(self._config, module.layer_idx)
        out: Tensor = attention(q[0].transpose(0, 1), *pages, page_table=self._tables[group], **options)
        return out.transpose(0, 1)[None]


def _store(module: nn.Module, new: Tensor, cached: Tensor, slots: Tensor) -> None:
    if new.shape[1:] != cached.shape[1:]:
        found, room = (list(tensor.shape[1:]) for tensor in (new, cached))
        refuse(PURPOSE, f"{type(module).__name__} has heads and dim {found}, and transformers' cache {room}")
    cached.index_copy_(0, slots, new)
