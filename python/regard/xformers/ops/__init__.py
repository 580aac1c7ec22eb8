"""The names of `xformers.ops` that concern attention."""

from regard.xformers.ops import fmha
from regard.xformers.ops.fmha import AttentionBias, LowerTriangularMask, memory_efficient_attention

__all__ = ["AttentionBias", "LowerTriangularMask", "fmha", "memory_efficient_attention"]
