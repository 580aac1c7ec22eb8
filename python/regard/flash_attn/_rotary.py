"""Rotary embedding, in both of FlashAttention's styles."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    """Tables of cosines and sines. If `interleaved`, a pair is two neighbours, or else one of each half."""

    cos: Tensor
    sin: Tensor
    interleaved: bool

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor, interleaved: bool, dim: int) -> "Rotary":
        if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > dim:
            raise ValueError(f"cos and sin must both be [positions, n], with n at most {dim // 2}")
        return cls(cos, sin, interleaved)

    def at(self, positions: Tensor) -> "Rotary":
        """The tables' rows at `positions`, in float32, with an axis that broadcasts over the heads."""
        rows = positions[..., None]
        return Rotary(self.cos[rows].float(), self.sin[rows].float(), self.interleaved)

    def rotate(self, x: Tensor) -> Tensor:
        """Turns [batch, tokens, heads, dim] by the angles that `at` chose."""
        pairs = self.cos.shape[-1]
        shape, axis = ((pairs, 2), -1) if self.interleaved else ((2, pairs), -2)
        real, imaginary = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
        parts = (
            (real * self.cos).addcmul_(imaginary, self.sin, value=-1),
            (real * self.sin).addcmul_(imaginary, self.cos),
        )
        rotated = torch.stack(parts, axis).flatten(-2).to(x.dtype)
        return rotated if 2 * pairs == x.shape[-1] else torch.cat((rotated, x[..., 2 * pairs :]), -1)
