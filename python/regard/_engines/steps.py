"""One step of an engine, as calls of Regard. New tokens are [tokens, heads, dim], perhaps with padding.

Without a CUDA graph, this code runs in every layer of every step. So it calls the functions behind
`attention` and `append`, since parsing their many keywords would take longer than the rest of the plug-in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from regard.torch import WorkList
from regard.torch._append import launch_append
from regard.torch._attention import attend_as_given


@dataclass
class Step:
    """What a step's layers share. For a graph, the engine updates the tensors in place."""

    starts: Tensor
    """[requests + 1], where each request's new tokens lie."""
    lengths: Tensor
    """[requests], each request's keys, its new tokens included."""
    table: Tensor
    """[requests, pages], the page table."""
    longest: int | None
    """A hint at the most new tokens in one request."""
    draft_mask: Tensor | None = None
    work_list: WorkList = field(default_factory=WorkList)


class Cache(NamedTuple):
    """One layer's paged cache."""

    k: Tensor
    """[pages, page size, heads, dim]"""
    v: Tensor
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None

    def scaled(self, k_scale: Tensor | None, v_scale: Tensor | None) -> "Cache":
        """The engines' layers have scales whatever the cache's type, and apply them only to 8 bits."""
        return Cache(self.k, self.v, k_scale, v_scale) if self.k.itemsize == 1 else self

    def store(self, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        """Writes new tokens to their slots. v is None for a latent cache, where v is a part of k.

        An engine may pad the tokens and the slots to different counts, so the longer is cut.
        """
        if k.shape[0] != slots.shape[0]:
            count = min(k.shape[0], slots.shape[0])
            k, v, slots = k[:count], None if v is None else v[:count], slots[:count]
        tensors = {"k": k, "k_cache": self.k, "slots": slots}
        if self.k_descale is not None:
            tensors["k_descale"] = self.k_descale
        if v is not None:
            tensors["v"], tensors["v_cache"] = v, self.v
            if self.v_descale is not None:
                tensors["v_descale"] = self.v_descale
        launch_append(tensors, "thd", False, False)  # with no rotary embedding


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
    ) -> Sequence[Tensor]:
        """Attends to each request's cached keys. Returns `[out]`, or `[out, lse]` with `lse`."""
        tensors = {
            "q": q,
            "k": cache.k,
            "v": cache.v,
            "seqlens_kv": step.lengths,
            "page_table": step.table,
            "out": out,
        }
        if cache.k_descale is not None or cache.v_descale is not None:
            tensors["k_descale"], tensors["v_descale"] = cache.k_descale, cache.v_descale
        return self._attend(tensors, step, causal, lse)

    def over_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        step: Step,
        causal: bool,
        out: Tensor | None = None,
        lse: bool = False,
    ) -> Sequence[Tensor]:
        """Attends to each request's new keys alone, with no cache. Returns what `over_cache` does."""
        return self._attend(
            {"q": q, "k": k, "v": v, "cu_seqlens_kv": step.starts, "out": out}, step, causal, lse
        )

    def _attend(
        self, tensors: dict[str, Tensor | None], step: Step, causal: bool, lse: bool
    ) -> Sequence[Tensor]:
        scale, reach, softcap, tensors["alibi_slopes"], tensors["sinks"], deterministic = self
        tensors["cu_seqlens_q"], tensors["draft_mask"] = step.starts, step.draft_mask
        # fmt: off
        options = {
            "layout": "thd", "scale": scale, "causal": causal, "window_left": reach, "window_right": reach,
            "softcap": softcap, "dropout_p": 0.0, "max_seqlen_q": step.longest,
            "deterministic": deterministic,
        }
        # fmt: on
        return attend_as_given(options, tensors, lse, step.work_list)
