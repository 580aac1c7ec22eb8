"""The attention of `transformer_engine.jax.flax`."""

from regard._frameworks import require

require("flax", __name__)

from regard.transformer_engine.jax.flax.transformer import DotProductAttention

__all__ = ["DotProductAttention"]
