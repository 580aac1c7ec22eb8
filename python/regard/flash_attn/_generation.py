"""Appending to a cache and attending to it, as FlashAttention-2 and -3 both do."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._native import plan
from regard._renaming import renaming
from regard.flash_attn._cache import Cache
from regard.flash_attn._conventions import NAMES
from regard.flash_attn._ranges import require_within, within
from regard.torch import append
from regard.torch._attention import Keywords, read_arguments
from regard.torch._launch import result_type
from regard.torch._private import needs_dispatcher
from regard.torch._refusals import not_a_tensor
from regard.torch._scalars import is_integer

Attend = Callable[[Tensor, Tensor, Tensor, Keywords], Any]

_CAPACITY = "the cache's capacity"
_REFUSED = -1  # a length or page number that makes the library give NaN and an error


class Places(NamedTuple):
    """Where the sequences lie in the caches, by FlashAttention's arguments."""

    cache_seqlens: int | Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    table: Tensor | None
    table_name: str


class New(NamedTuple):
    """The tokens to append, by FlashAttention's arguments."""

    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    q_step: int
    cu_seqlens_k_new: Tensor | None = None
    rotary_seqlens: Tensor | None = None


def fixes_splits(num_splits: int) -> bool:
    """Whether `num_splits` asks for results that do not depend on the batch, as any value but 0 does."""
    if num_splits < 0:
        raise ValueError(f"num_splits is {num_splits}; it must not be negative")
    return num_splits > 0


def generate(
    attend: Attend, keywords: Keywords, q: Tensor, k_cache: Tensor, v_cache: Tensor, places: Places, new: New
) -> Any:
    """Appends any new tokens, and returns `attend(q, k_cache, v_cache, keywords)`.

    The lengths and the page table are first added to `keywords`.
    """
    packed = keywords.get("cu_seqlens_q")
    _check_forms(q, k_cache, v_cache, packed)
    batch = _Batch(q.shape[0] if packed is None else packed.shape[0] - 1, q.device)
    cache = _open(batch, k_cache, v_cache, places)
    if packed is not None:
        cache = cache._replace(table=cache.pages)

    appends = not (new.k is None and new.v is None and new.rotary_cos is None and new.rotary_sin is None)
    high, why = cache.capacity, _CAPACITY
    if appends:
        high, why = high - _count(new, places, cache), "to leave room for k"
    if new.rotary_seqlens is not None:
        batch.tensor("rotary_seqlens", new.rotary_seqlens)
    used = cache.capacity if places.cache_seqlens is None else places.cache_seqlens
    if places.cache_leftpad is None:
        first, lengths = None, batch.integers("cache_seqlens", used, high, why)
    else:
        first, valid = batch.bounded("cache_leftpad", places.cache_leftpad, cache.capacity)
        lengths, fits = batch.bounded("cache_seqlens", used, high, why)
        lengths = torch.where(valid & fits, lengths, _REFUSED)

    try:
        if appends:
            _refuse_now(q, cache.k, cache.v, {**keywords, "page_table": cache.table, "seqlens_kv": lengths})
            q, lengths = _append(q, cache, lengths, new, keywords)
        if first is not None:
            lengths = torch.where(lengths < 0, _REFUSED, (lengths - first).clamp(min=0))
            cache = cache.starting_at(first)
        return _attend(attend, q, cache, {**keywords, "page_table": cache.table, "seqlens_kv": lengths})
    except (TypeError, ValueError) as error:
        error.args = (_in_their_names(str(error), places, new),)
        raise


def _check_forms(q: Tensor, k_cache: Tensor, v_cache: Tensor, cu_seqlens_q: Tensor | None) -> None:
    if cu_seqlens_q is not None:
        _require_indices("cu_seqlens_q", cu_seqlens_q)
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if tensor.dim() != (rank := 3 if name == "q" and cu_seqlens_q is not None else 4):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have {rank} axes")
    # Left padding flattens these two axes, so `attention` would not see that they differ.
    if v_cache.shape[:2] != k_cache.shape[:2]:
        raise ValueError(
            f"v_cache has shape {list(v_cache.shape)}; it must begin with k_cache's {list(k_cache.shape[:2])}"
        )


_of_attention = renaming(**NAMES, k="k_cache", v="v_cache")


@_of_attention
def _attend(attend: Attend, q: Tensor, cache: Cache, keywords: Keywords) -> Any:
    return attend(q, cache.k, cache.v, keywords)


@_of_attention
def _refuse_now(q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> None:
    """Plans the attention without running it, so that a bad call raises before the cache is written."""
    if not needs_dispatcher((q, k, v)):
        plan("forward", *read_arguments(q, k, v, keywords), ("out",))


def _append(q: Tensor, cache: Cache, lengths: Tensor, new: New, keywords: Keywords) -> tuple[Tensor, Tensor]:
    """Writes the new tokens. Returns q, rotated if asked, and the new lengths."""
    assert new.k is not None
    assert new.v is not None
    rotary: Keywords = {}
    if new.rotary_cos is not None or new.rotary_sin is not None:
        rotary = {"cos": new.rotary_cos, "sin": new.rotary_sin, "interleaved": new.rotary_interleaved}
        rotary["positions"] = lengths if new.rotary_seqlens is None else new.rotary_seqlens
        rotary["q_step"] = new.q_step
    packed = keywords.get("cu_seqlens_q")
    together = packed is new.cu_seqlens_k_new
    if rotary and not together:
        q = _rotated(q, packed, rotary)
    k, v = new.k, new.v
    descales: Keywords = {name: keywords.get(name) for name in ("k_descale", "v_descale")}
    if k.dtype == v.dtype == cache.k.dtype == torch.float8_e4m3fn:
        # `append` takes no e4m3 tokens. Widening is exact, so with no descale they are stored as they are.
        k, v, descales = k.to(result_type(q)), v.to(result_type(q)), {}
    rotated, new_lengths = append(
        k, v, cache.k, cache.v, seqlens_kv=lengths, page_table=cache.table, **descales,
        q=q if rotary and together else None, **rotary, **_packing(new.cu_seqlens_k_new),
    )  # fmt: skip
    assert new_lengths is not None
    return q if rotated is None else rotated, new_lengths


@renaming(cu_seqlens="cu_seqlens_q")
def _rotated(q: Tensor, starts: Tensor | None, rotary: Keywords) -> Tensor:
    """Rotates queries that are not packed as the new keys are, by an `append` that writes no token."""
    nowhere = torch.full(q.shape[:-2], -1, device=q.device)
    cache = q.new_empty(1, 1, 1, q.shape[-1])
    rotated, _ = append(q[..., :1, :], None, cache, None, **_packing(starts), slots=nowhere, q=q, **rotary)
    assert rotated is not None
    return rotated


def _packing(starts: Tensor | None) -> Keywords:
    return {} if starts is None else {"layout": "thd", "cu_seqlens": starts}


def _count(new: New, places: Places, cache: Cache) -> int:
    """Checks the new tokens, and returns how many each sequence has, or 0 if only the device knows."""
    if new.k is None or new.v is None or places.cache_seqlens is None:
        raise ValueError("k, v, rotary_cos and rotary_sin each need all of k, v and cache_seqlens")
    for name, tokens, pages in (("k", new.k, cache.k), ("v", new.v, cache.v)):
        if tokens.shape[-2:] != pages.shape[2:]:
            raise ValueError(f"{name} has shape {list(tokens.shape)}; it must end as {name}_cache's does")
    count = new.k.shape[1] if new.cu_seqlens_k_new is None and new.k.dim() == 4 else 0
    if count > cache.capacity:
        raise ValueError(f"k has {count} tokens, but the cache holds only {cache.capacity}")
    return count


def _in_their_names(message: str, places: Places, new: New) -> str:
    """Puts FlashAttention's names in place of Regard's, anywhere in an error's message.

    An error that a GPU found in an earlier call does not begin with the argument's name.
    """
    derived = places.cache_leftpad is not None or places.cache_batch_idx is not None
    if derived or message.startswith("an earlier call"):  # -1 may replace the caller's bad value
        message = message.replace(f" holds {_REFUSED} ", " holds a bad value ")
    table = places.table_name
    sources = {
        "seqlens_kv": "cache_seqlens" if places.cache_leftpad is None else "cache_leftpad or cache_seqlens",
        "page_table": table if places.cache_batch_idx is None else f"cache_batch_idx or {table}",
        "positions or seqlens_kv": "cache_seqlens" if new.rotary_seqlens is None else "rotary_seqlens",
        "cu_seqlens": "cu_seqlens_k_new",
        "cos": "rotary_cos",
        "sin": "rotary_sin",
    }
    return re.sub(r"positions or seqlens_kv|\w+", lambda word: sources.get(word[0], word[0]), message)


def _require_indices(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise not_a_tensor(name, value)
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has type {value.dtype}; it must be int32 or int64")


class _Batch(NamedTuple):
    """Reads the arguments that have one integer for each sequence."""

    size: int
    device: torch.device

    def integers(self, name: str, value: int | Tensor, high: int, why: str) -> Tensor:
        """The argument as a tensor [batch]. Only a Python integer's range is checked here."""
        if is_integer(value):
            require_within(name, value, high, why)
            return torch.full((self.size,), value, dtype=torch.int32, device=self.device)
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is {value!r}; it must be an integer or a tensor")
        return self.tensor(name, value)

    def tensor(self, name: str, value: Tensor) -> Tensor:
        _require_indices(name, value)
        if value.shape != (self.size,) or value.device != self.device:
            raise ValueError(
                f"{name} is {list(value.shape)} on {value.device}; it must be [{self.size}] on {self.device}"
            )
        return value

    def bounded(
        self, name: str, value: int | Tensor, high: int, why: str = _CAPACITY
    ) -> tuple[Tensor, Tensor]:
        """The values clamped to [0, high], so safe to index with, and which of them were in that range."""
        values = self.integers(name, value, high, why)
        return values.clamp(0, high), within(name, values, high, why)


def _open(batch: _Batch, k_cache: Tensor, v_cache: Tensor, places: Places) -> Cache:
    """The caches with one entry, or one row of the page table, for each of q's sequences."""
    table, entries = places.table, places.cache_batch_idx
    if table is not None:
        _require_indices(places.table_name, table)
        if table.dim() != 2:
            raise ValueError(f"{places.table_name} has shape {list(table.shape)}; it must be [batch, pages]")
    name, rows = ("k_cache", k_cache.shape[0]) if table is None else (places.table_name, table.shape[0])
    if rows < (batch.size if entries is None else min(batch.size, 1)):
        raise ValueError(f"{name} has {rows} entries, which is too few for q's {batch.size} sequences")
    if entries is None:
        if table is None and rows > batch.size:
            return Cache(k_cache[: batch.size], v_cache[: batch.size], None)
        return Cache(k_cache, v_cache, table)
    entries, valid = batch.bounded("cache_batch_idx", entries, rows - 1, f"the last entry of {name}")
    pages = entries[:, None] if table is None else table[entries]
    return Cache(k_cache, v_cache, torch.where(valid[:, None], pages, _REFUSED))
