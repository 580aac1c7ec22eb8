"""Regard for Flax's attention layers, in linen and NNX."""

from regard._frameworks import require

require("jax", __name__)

from regard.flax._attention import dot_product_attention

__all__ = ["dot_product_attention"]
