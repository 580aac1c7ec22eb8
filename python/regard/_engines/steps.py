"""One step of an engine, as calls of Regard. New tokens are [tokens, heads, dim], perhaps with padding."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard.torch import WorkList, append, attention


@dataclass
class Step:
    """What a step's layers share. For a graph, the engine updates the tensors in place."""

    starts: Tensor
    """[requests + 1], where each request's new tokens lie."""
    lengths: Tensor
    """[requests], new tokens included."""
    table: Tensor
    longest: int | None
    """A hint at the most new tokens in one request."""
    draft_mask: Tensor | None = None
    work_list: WorkList = field(default_factory=WorkList)


class Cache(NamedTuple):
    k: Tensor
    """[pages, page size, heads, dim]"""
    v: Tensor
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None

    @classmethod
    def of(cls, k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> "Cache":
        """The engines' layers have scales whatever the cache's type, and apply them only to 8 bits."""
        return cls(k, v, k_scale, v_scale) if k.dtype == torch.float8_e4m3fn else cls(k, v)

    def store(self, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        """v is None where it is a part of k. The tokens or the slots may have more padding than the other."""
        if k.shape[0] != slots.shape[0]:
            count = min(k.shape[0], slots.shape[0])
            k, v, slots = k[:count], None if v is None else v[:count], slots[:count]
        v_cache, v_descale = (None, None) if v is None else (self.v, self.v_descale)
        append(
            k, v, self.k, v_cache, layout="thd", slots=slots, k_descale=self.k_descale, v_descale=v_descale
        )


class Scores(NamedTuple):
    """A layer's options."""

    scale: float
    reach: int | None = None
    """How many keys a query sees on each side of its own."""
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    deterministic: bool = False

    def over_cache(
        self, q: Tensor, cache: Cache, step: Step, causal: bool, out: Tensor | None = None, lse: bool = False
    ) -> Any:
        return self._attend(
            q, cache.k, cache.v, step, causal, out, lse, seqlens_kv=step.lengths, page_table=step.table,
            k_descale=cache.k_descale, v_descale=cache.v_descale,
        )  # fmt: skip

    def over_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        step: Step,
        causal: bool,
        out: Tensor | None = None,
        lse: bool = False,
    ) -> Any:
        return self._attend(
            q, k, v, step, causal, out, lse, cu_seqlens_kv=step.starts, max_seqlen_kv=step.longest
        )

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        step: Step,
        causal: bool,
        out: Tensor | None,
        lse: bool,
        **keys: Any,
    ) -> Any:
        return attention(
            q, k, v, layout="thd", scale=self.scale, causal=causal, window=(self.reach, self.reach),
            alibi_slopes=self.alibi_slopes, softcap=self.softcap, sinks=self.sinks, cu_seqlens_q=step.starts,
            max_seqlen_q=step.longest, draft_mask=step.draft_mask, out=out, work_list=step.work_list,
            deterministic=self.deterministic, return_lse=lse, **keys,
        )  # fmt: skip
