"""Dropout's random state, and its mask in plain tensor operations. docs/semantics.md defines the mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_FRACTION_MULTIPLIER = 0x9E3779B1


def draw_rng_state(device: torch.device) -> Tensor:
    """Drawn on the device, so that seeding, checkpointing and graph replay treat it as any other draw."""
    return torch.randint(2**63 - 1, (2,), dtype=torch.int64, device=device)


def dropout_mask(shape: Sequence[int], p: float, rng_state: Tensor) -> Tensor:
    """Which weights `attention(..., dropout_p=p, rng_state=rng_state)` keeps, on every back end.

    `shape` is [b, h, sq, skv]. The result is boolean, and on the device of `rng_state`.
    """
    _check(shape, p, rng_state)
    batch, heads, queries, keys = (torch.arange(size, device=rng_state.device) for size in shape)
    query_cells, key_cells = (
        torch.arange((size + 15) // 16 * 4, device=rng_state.device) for size in shape[2:]
    )

    seed, offset = rng_state.unbind()
    zero = torch.zeros_like(seed)
    key = _philox((*_halves(offset), zero, zero), _halves(seed))[:2]
    counter = (key_cells, query_cells[:, None], heads[:, None, None], batch[:, None, None, None])
    cells = _kept_in_cells(_philox(counter, key), float(p)).int()

    bits = cells[:, :, _cell(queries)][..., _cell(keys)]
    bit = (4 * _place(queries)[:, None] + _place(keys)).int()
    return (bits >> bit & 1).bool()


def _check(shape: Sequence[int], p: float, rng_state: Tensor) -> None:
    if len(shape) != 4 or any(isinstance(size, float) or size < 0 for size in shape):
        raise ValueError(f"shape is {list(shape)}; it must be [b, h, sq, skv]")
    if not 0 <= p <= 1:
        raise ValueError(f"p is {p}; it must be from 0 to 1")
    if not isinstance(rng_state, Tensor) or rng_state.dtype != torch.int64:
        raise TypeError(f"rng_state is {rng_state!r}; it must be an int64 tensor")
    if rng_state.shape != (2,):
        raise ValueError(f"rng_state has shape {list(rng_state.shape)}; it must be [2]")


def _cell(index: Tensor) -> Tensor:
    """One Philox call serves a cell of 4 queries by 4 keys. This is a token's cell along its axis."""
    return index // 16 * 4 + index % 8 // 2


def _place(index: Tensor) -> Tensor:
    """A token's place in its cell, from 0 to 3."""
    return index % 2 + index // 8 % 2 * 2


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & _WORD, value >> 32 & _WORD


def _philox(words: Sequence[Tensor], key: Sequence[Tensor]) -> Sequence[Tensor]:
    """Philox4x32, with each 32-bit word in an int64."""
    for _ in range(_ROUNDS):
        first_low, first_high = _halves(words[0] * _MULTIPLIERS[0])
        second_low, second_high = _halves(words[2] * _MULTIPLIERS[1])
        words = (second_high ^ words[1] ^ key[0], second_low, first_high ^ words[3] ^ key[1], first_low)
        key = [part + step & _WORD for part, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def _kept_in_cells(random: Sequence[Tensor], p: float) -> Tensor:
    """Bit e tells whether element e's 24-bit number is at least p. All 16 are compared at once."""
    threshold = (int(p * 2**25) + 1) // 2
    top = min(threshold >> 16, 255)
    fraction = (random[0] * _FRACTION_MULTIPLIER & _WORD) >> 16
    kept = (fraction >= threshold - (top << 16)) * 0xFFFF
    for bit in range(8):
        plane = random[bit % 4] >> bit // 4 * 16 & 0xFFFF
        kept = kept & plane if top >> bit & 1 else kept | plane
    return kept
