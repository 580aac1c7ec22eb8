"""What the back ends do with vLLM's tensors. It imports no vLLM, so it can be tested where there is none."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regard._engines.steps import Cache, Scores, Step


@dataclass
class Metadata(Step):
    """What vLLM builds once for each step, and passes to every layer."""

    causal: bool = True

    @classmethod
    def of(cls, common: Any) -> "Metadata":
        """From a `CommonAttentionMetadata`. Views of vLLM's own buffers keep their addresses for a graph."""
        if isinstance(common.causal, Tensor):
            raise NotImplementedError("causal is a tensor; REGARD takes one flag for all requests of a step")
        count = common.num_reqs
        starts, lengths = common.query_start_loc[: count + 1], common.seq_lens[:count]
        table, longest = common.block_table_tensor[:count], int(common.max_query_len)
        return cls(starts, lengths, table, longest, causal=common.causal)


class Layer:
    """The methods of vLLM's `AttentionImpl`."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.has_cache = attn_type not in ("encoder", "encoder_only")
        self.scores = Scores(
            self.scale,
            reach=None if sliding_window is None else sliding_window - 1,  # vLLM's counts the token itself
            softcap=logits_soft_cap or None,
            alibi_slopes=None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            sinks=sinks,
        )

    def open(self, layer: Any, kv_cache: Tensor) -> Cache:
        """k and v as views of vLLM's cache, which is [pages, heads, page size, k's dim + v's dim]."""
        # Making views is slow, so they are kept. They are kept on the tensor, so that they are freed with it.
        cache: Cache | None = kv_cache.__dict__.get("_regard_views")
        if cache is None:
            pages = _typed(kv_cache.detach()).transpose(1, 2)
            k, v = pages.tensor_split([self.head_size], 3)
            cache = kv_cache.__dict__["_regard_views"] = Cache(k, v)
        return cache.scaled(layer._k_scale, layer._v_scale)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache and kv_cache.numel():  # it is empty while vLLM measures memory
            self.open(layer, kv_cache).store(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale is given, but REGARD does not quantize its output")
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        if self.has_cache:
            self.attend(query, key, value, self.open(layer, kv_cache), attn_metadata, output)
        else:
            self.scores.over_new_tokens(query, key, value, attn_metadata, False, output)
        return output

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, step: Metadata, out: Tensor) -> None:
        self.scores.over_cache(q, cache, step, step.causal, out)


def store_latent(latent: Tensor, rotary: Tensor, kv_cache: Tensor, slots: Tensor, scale: Tensor) -> None:
    """A row of the cache, [pages, page size, dim], is a token's latent vector and then its rotary key."""
    first, second = _typed(kv_cache).unsqueeze(2).split_with_sizes((latent.shape[1], rotary.shape[2]), 3)
    cache = Cache(first, second).scaled(scale, scale)
    cache.store(latent.unsqueeze(1), rotary if rotary.shape[2] else None, slots.flatten())


def open_latent(kv_cache: Tensor, rank: int, scale: Tensor) -> Cache:
    k = _typed(kv_cache).unsqueeze(2)
    return Cache(k, k.narrow(3, 0, rank)).scaled(scale, scale)


def _typed(kv_cache: Tensor) -> Tensor:
    """vLLM may hold an e4m3 cache as bytes."""
    return kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache
