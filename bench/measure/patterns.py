"""Masks and score functions that people write for FlexAttention, through `regard.flex_attention`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn.attention import flex_attention as torch_flex

from bench.measure.expected import require_close
from bench.measure.timing import median_seconds
from bench.records import Record
from regard.flex_attention import create_block_mask, flex_attention

Mod = Callable[..., Tensor]


@dataclass(frozen=True)
class Mods:
    mask: Mod | None = None
    score: Mod | None = None
    learned: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Pattern:
    name: str
    batch: int
    tokens: int
    heads: int
    dim: int
    mods: Callable[["Pattern"], Mods]
    per_head: bool = False
    recorded: bool = True  # otherwise PyTorch's FlexAttention is compiled, and runs beside Regard


def _prefix_documents(p: Pattern) -> Mods:
    """Packed documents, each causal but for its first 300 tokens."""
    document = (torch.rand(p.tokens) < 1 / 3000).cumsum(0).int()
    start = torch.searchsorted(document, document).int()
    return Mods(lambda b, h, i, j: (document[i] == document[j]) & ((i >= j) | (j - start[j] < 300)))


def _streaming(_: Pattern) -> Mods:
    return Mods(lambda b, h, i, j: (i >= j) & ((i - j < 1024) | (j < 4)))


def _neighbourhood(_: Pattern) -> Mods:
    """An image 128 pixels wide, where each sees the 17 x 17 around it."""

    def near(a: Tensor, b: Tensor) -> Tensor:
        return (a.clamp(8, 119) - b).abs() <= 8

    return Mods(lambda b, h, i, j: near(i // 128, j // 128) & near(i % 128, j % 128))


def _chosen_blocks(p: Pattern) -> Mods:
    """Each head keeps an eighth of its blocks, as sparse video models do."""
    blocks = p.tokens // 128
    kept = (torch.rand(p.heads, blocks, blocks) < 1 / 8) | torch.eye(blocks, dtype=torch.bool)
    return Mods(lambda b, h, i, j: kept[h, i // 128, j // 128])


def _block_diffusion(p: Pattern) -> Mods:
    """A noisy copy and then a clean copy of one text, in blocks of 32."""
    half = p.tokens // 2

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        mine, other = i % half // 32, j % half // 32
        return torch.where(j < half, (i < half) & (mine == other), other < mine + (i >= half).int())

    return Mods(visible)


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def _relative(p: Pattern) -> Mods:
    """A learned bias for each head and distance, as T5 has."""
    table = torch.randn(p.heads, 2 * p.tokens, requires_grad=True)
    return Mods(None, lambda s, b, h, i, j: s + table[h, j - i + p.tokens], [table])


def _forgetting(p: Pattern) -> Mods:
    """A learned decay between each query and key, as the Forgetting Transformer has."""
    decay = torch.rand(p.batch, p.heads, p.tokens).mul(-0.01).cumsum(-1)
    of_query, of_key = decay.clone().requires_grad_(), decay.clone().requires_grad_()
    return Mods(_causal, lambda s, b, h, i, j: s + of_query[b, h, i] - of_key[b, h, j], [of_query, of_key])


def _alibi(p: Pattern) -> Mods:
    return Mods(_causal, lambda s, b, h, i, j: s + (j - i) * torch.exp2(-8 * (h + 1) / p.heads))


def _softcap(_: Pattern) -> Mods:
    return Mods(lambda b, h, i, j: (i >= j) & (i - j < 4096), lambda s, b, h, i, j: 30 * torch.tanh(s / 30))


def _gate(p: Pattern) -> Mods:
    """No sum of terms, so Regard too compiles a kernel for it."""
    gate = torch.rand(p.batch, p.heads, p.tokens)
    return Mods(None, lambda s, b, h, i, j: s * gate[b, h, j])


PATTERNS = [
    Pattern("mask/prefix-documents", 1, 32768, 16, 128, _prefix_documents),
    Pattern("mask/streaming", 1, 32768, 16, 128, _streaming),
    Pattern("mask/neighbourhood", 2, 16384, 16, 64, _neighbourhood),
    Pattern("mask/chosen-blocks", 1, 16384, 12, 128, _chosen_blocks, per_head=True),
    Pattern("mask/block-diffusion", 2, 8192, 16, 128, _block_diffusion),
    Pattern("score/relative", 2, 4096, 16, 64, _relative),
    Pattern("score/forgetting", 2, 4096, 16, 128, _forgetting),
    Pattern("score/alibi", 2, 4096, 16, 128, _alibi),
    Pattern("score/softcap", 1, 8192, 16, 128, _softcap),
    Pattern("score/gate", 2, 4096, 16, 128, _gate, recorded=False),
]


def _last_head(p: Pattern, mods: Mods, inputs: Sequence[Tensor]) -> tuple[Tensor, int]:
    """Its output in float32, and the pairs that it sees."""
    q, k, v = (tensor[-1, -1].detach().float() for tensor in inputs)
    tokens = torch.arange(p.tokens, dtype=torch.int32)
    place = (torch.tensor(p.batch - 1), torch.tensor(p.heads - 1), tokens[:, None], tokens[None])
    scores = q @ k.T * p.dim**-0.5
    scores = mods.score(scores, *place).detach() if mods.score else scores
    scores = scores.masked_fill(~mods.mask(*place), -torch.inf) if mods.mask else scores
    return scores.softmax(-1) @ v, int(scores.isfinite().sum())


def _compiled_flex_attention() -> Callable[..., Any]:
    functorch_config.donated_buffer = False  # backward runs many times
    return torch.compile(torch_flex.flex_attention, dynamic=False)


def time_pattern(p: Pattern, device: str) -> Record:
    """Making the block mask is not timed."""
    torch.manual_seed(0)
    with torch.device(device):
        mods = p.mods(p)
        *inputs, dout = torch.randn(4, p.batch, p.heads, p.tokens, p.dim, dtype=torch.bfloat16)
        expected, pairs = _last_head(p, mods, inputs)
    q, k, v = (tensor.clone().requires_grad_() for tensor in inputs)
    heads = p.heads if p.per_head else None
    blocks = (
        create_block_mask(mods.mask, None, heads, p.tokens, p.tokens, device=device) if mods.mask else None
    )
    contenders: dict[str, Callable[..., Any]] = {"regard": flex_attention}
    if not p.recorded:
        contenders["flex"] = _compiled_flex_attention()
    forwards = {name: partial(attend, q, k, v, mods.score, blocks) for name, attend in contenders.items()}
    backwards = {}
    for name, forward in forwards.items():
        out = forward()
        require_close(out[-1, -1], expected, 1e-2)
        backwards[name] = partial(torch.autograd.grad, out, [q, k, v, *mods.learned], dout, retain_graph=True)
        backwards[name]()
    product = 2 * p.dim * pairs * p.batch * p.heads
    passes = {
        "forward": {"work": 2 * product, "seconds": median_seconds(forwards, device)},
        "backward": {"work": 5 * product, "seconds": median_seconds(backwards, device)},
    }
    return {"sizes": f"{p.batch}, {p.tokens}, {p.heads}, {p.dim}", "passes": passes}
