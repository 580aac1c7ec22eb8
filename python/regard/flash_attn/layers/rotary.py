"""Rotary embedding. `cos` and `sin` are [positions, n], and turn the first 2n elements of each head."""

import math

import torch
from torch import Tensor

from regard.flash_attn._ranges import require_within, within
from regard.flash_attn._rotary import Rotary
from regard.torch._without_autocast import without_autocast

Offsets = int | Tensor
"""The position of each sequence's first token: one for all, or [batch]."""

_POSITIONS, _WHY = "seqlen_offsets plus a token's place", "the last position in cos"


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns every pair by a right angle."""
    shape, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    real, imaginary = torch.unflatten(x, -1, shape).unbind(axis)
    return torch.stack((-imaginary, real), axis).flatten(-2)


@without_autocast
def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`cos` and `sin` are each token's own: [tokens, n] or [batch, tokens, n]."""
    rotary = Rotary(cos[..., None, :], sin[..., None, :], interleaved)
    return rotary.rotate(x.to(torch.promote_types(x.dtype, cos.dtype)))


@without_autocast
def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [batch, tokens, heads, dim], or with `cu_seqlens` [tokens, heads, dim]. `max_seqlen` is a hint."""
    if x.dim() != (rank := 4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {list(x.shape)}; it must have {rank} axes")
    batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(seqlen_offsets, Tensor) and seqlen_offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets has shape {list(seqlen_offsets.shape)}; it must be [{batch}]")
    rotary = Rotary.of(cos, sin, interleaved, x.shape[-1])

    if cu_seqlens is not None:
        rotary = _at(rotary, _packed_positions(len(x), cu_seqlens, seqlen_offsets))
    elif isinstance(seqlen_offsets, Tensor):
        rotary = _at(rotary, seqlen_offsets[:, None] + torch.arange(x.shape[1], device=x.device))
    else:
        require_within(_POSITIONS, seqlen_offsets, len(cos) - 1, _WHY)
        require_within(_POSITIONS, seqlen_offsets + max(x.shape[1] - 1, 0), len(cos) - 1, _WHY)
        rotary = rotary.at(torch.arange(seqlen_offsets, seqlen_offsets + x.shape[1], device=x.device))
    return x.copy_(rotary.rotate(x)) if inplace else rotary.rotate(x)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Offsets = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place. qkv is [batch, tokens, 3, heads, dim], or has all their heads on one axis."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        parts: tuple[int | slice, ...] = 0, 1
    elif qkv.dim() == 4 and num_heads_q is not None and num_heads_q in range(qkv.shape[2] - 2, 0, -2):
        parts = slice(num_heads_q), slice(num_heads_q, (num_heads_q + qkv.shape[2]) // 2)
    else:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)} and num_heads_q is {num_heads_q}; it must be "
            "[batch, tokens, 3, heads, dim] or [batch, tokens, num_heads_q + 2 * key-value heads, dim]"
        )
    for_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for part, tables in zip(parts, ((cos, sin), for_keys), strict=True):
        apply_rotary_emb(qkv[:, :, part], *tables, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: Offsets = 0
) -> Tensor:
    """Turns k in place. kv is [batch, tokens, 2, heads, dim]."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {list(kv.shape)}; it must be [batch, tokens, 2, heads, dim]")
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps tables for `dim` elements, and applies them in place. `scale_base` adds the decay of xPos.

    Its private names are FlashAttention's too, since libraries subclass it.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Tensor
    _sin_cached: Tensor
    _cos_k_cached: Tensor
    _sin_k_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = None  # type: ignore[assignment]

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Offsets = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, `qkv` is only q. With a tensor of offsets, `max_seqlen` sizes the tables."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        if self._cos_cached is None:
            raise ValueError("max_seqlen is None; the first call with a tensor for seqlen_offset needs it")
        for_queries = self._cos_cached, self._sin_cached
        for_keys = for_queries if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_queries, *for_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *for_queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_keys, self.interleaved, seqlen_offset)

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** -self._fractions(device)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        cached = self._cos_cached
        if cached is not None and seqlen <= len(cached) and (cached.device, cached.dtype) == (device, dtype):
            return
        # A model in 16 bits has rounded the buffer, and the angles need all of float32.
        frequencies = (
            self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        )
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(device)
        tables = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((table / decay).to(dtype) for table in tables)
            tables = tables[0] * decay, tables[1] * decay
        self._cos_cached, self._sin_cached = (table.to(dtype) for table in tables)
        self._seq_len_cached = seqlen


def _packed_positions(count: int, starts: Tensor, offsets: Offsets) -> Tensor:
    """Each packed token's position. A token outside all sequences gets 0."""
    tokens = torch.arange(count, device=starts.device)
    sequences = torch.searchsorted(starts[1:-1].contiguous(), tokens, right=True)
    positions = tokens - starts[sequences] + (offsets[sequences] if isinstance(offsets, Tensor) else offsets)
    return positions * ((tokens >= starts[0]) & (tokens < starts[-1]))


def _at(rotary: Rotary, positions: Tensor) -> Rotary:
    """`Rotary.at` with a check. A position outside the tables is an error, or on a GPU gives NaN."""
    last = len(rotary.cos) - 1
    valid = within(_POSITIONS, positions, last, _WHY)
    chosen = rotary.at(positions.clamp(0, last))
    return chosen._replace(cos=chosen.cos.masked_fill(~valid[..., None, None], math.nan))
