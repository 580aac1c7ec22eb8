"""One step of a serving engine: packed queries of very different lengths, against a paged cache."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bench.measure.expected import require_close
from bench.measure.timing import median_seconds
from bench.records import Record
from regard.torch import WorkList, attention

# The layers take turns, and their caches are together at least this large, so that none stays in L2.
_ROTATED_BYTES = 200e6

Request = tuple[int, int]
"""Its new queries, and its keys with the new ones."""


@dataclass(frozen=True)
class Step:
    name: str
    what: str
    requests: Sequence[Request]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16
    window: int | None = None
    deterministic: bool = False
    cache: torch.dtype = torch.bfloat16
    latent: int | None = None
    """v is so many first columns of k."""

    def keys_seen(self, place: int) -> int:
        return min(place + 1, self.window or place + 1)

    def cache_bytes(self) -> int:
        keys = sum(min(total, self.keys_seen(total - new) + new - 1) for new, total in self.requests)
        return keys * self.kv_heads * self.dim * (1 if self.latent else 2) * self.cache.itemsize

    def work(self) -> Record:
        pairs = sum(self.keys_seen(i) for new, total in self.requests for i in range(total - new, total))
        columns = self.heads * (self.dim + (self.latent or self.dim))
        row_bytes = sum(new for new, _ in self.requests) * columns * 2
        return {"bytes": self.cache_bytes() + row_bytes, "flops": 2 * pairs * columns}


def caches(count: int, longest: int, queries: int = 1) -> list[Request]:
    generator = random.Random(count)
    return [(queries, generator.randint(longest // 8, longest)) for _ in range(count)]


_MIXED = Step("mixed", "120 decodes and a prompt of 2,000", [*caches(120, 7000), (2000, 2000)])
_WINDOW = replace(_MIXED, name="mixed-window", heads=64, dim=64, window=128)
_EXTENDS = Step("extends", "40 decodes and 24 requests of 40", [*caches(40, 9000), *caches(24, 9000, 40)])
_CHUNK = Step("long-chunk", "64 decodes and 512 queries at 32,768", [*caches(64, 8000), (512, 32768)])
_PREFILL = Step("prefill", "4 prompts of 4,096", [(4096, 4096)] * 4)
_DECODE = Step("decode", "100 decodes", caches(100, 8000))
_LATENT = Step("latent", "120 decodes", caches(120, 8000), heads=16, kv_heads=1, dim=576, page=64, latent=512)
STEPS = [
    _DECODE,
    replace(_DECODE, name="decode-page-1", page=1),
    replace(_DECODE, name="decode-window", heads=64, dim=64, window=128),
    Step("skewed", "63 decodes at 1,000 and one at 100,000", [(1, 1000)] * 63 + [(1, 100_000)]),
    Step("one-user", "one decode at 3,000", [(1, 3000)]),
    Step("drafts", "64 requests of 5 queries", caches(64, 12000, 5)),
    _MIXED,
    replace(_MIXED, name="mixed-deterministic", deterministic=True),
    _WINDOW,
    _EXTENDS,
    _CHUNK,
    _PREFILL,
    replace(_PREFILL, name="prefill-page-1", page=1),
    *(
        replace(step, name=f"{step.name}-e4m3", cache=torch.float8_e4m3fn)
        for step in (_DECODE, _MIXED, _WINDOW, _EXTENDS, _CHUNK, _PREFILL)
    ),
    _LATENT,
    replace(_LATENT, name="latent-e4m3", cache=torch.float8_e4m3fn),
    replace(_LATENT, name="latent-128-heads", heads=128),
]


def serve(step: Step, device: str) -> Record:
    """The time of a layer that makes the work list, and of one that reuses it."""
    queries, keys = torch.tensor(step.requests, dtype=torch.int32, device=device).T.contiguous()
    pages = [-(-total // step.page) for _, total in step.requests]
    owned = torch.randperm(sum(pages), dtype=torch.int32, device=device).split(pages)
    q = torch.randn(int(queries.sum()), step.heads, step.dim, dtype=torch.bfloat16, device=device)
    count = min(int(_ROTATED_BYTES / step.cache_bytes()) + 1, 20)
    layers = [_cache(step, sum(pages), device) for _ in range(count)]
    options: dict[str, Any] = {
        "layout": "thd",
        "cu_seqlens_q": torch.nn.functional.pad(queries.cumsum(0), (1, 0)),
        "max_seqlen_q": int(queries.max()),
        "seqlens_kv": keys,
        "page_table": torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True),
        "window": (step.window and step.window - 1, 0),
        "deterministic": step.deterministic,
    }
    _check_last_request(
        step, attention(q, *layers[0], **options), q, [pool[:, :, 0].float()[owned[-1]] for pool in layers[0]]
    )

    turns, work_list = itertools.cycle(layers), WorkList()
    calls = {
        "first": lambda: attention(q, *next(turns), **options),
        "later": lambda: attention(q, *next(turns), **options, work_list=work_list),
    }
    sizes = f"{step.heads}/{step.kv_heads}, {step.dim}, {step.page}"
    return {"what": step.what, "sizes": sizes, **step.work(), "seconds": median_seconds(calls, device)}


def _cache(step: Step, pages: int, device: str) -> tuple[Tensor, Tensor]:
    def pool() -> Tensor:
        return torch.randn(pages, step.page, step.kv_heads, step.dim, dtype=torch.bfloat16, device=device).to(
            step.cache
        )

    k = pool()
    return k, k[..., : step.latent] if step.latent else pool()


def _check_last_request(step: Step, out: Tensor, q: Tensor, pages: Sequence[Tensor]) -> None:
    new, total = step.requests[-1]
    k, v = (pool.flatten(0, 1)[:total] for pool in pages)
    behind = torch.arange(total - new, total, device=q.device)[:, None] - torch.arange(total, device=q.device)
    visible = (behind >= 0) & (behind < (step.window or total))
    expected = (q[-new:, 0].float() @ k.T * step.dim**-0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v
    require_close(out[-new:, 0], expected, 1e-2)
