"""Regard for JAX."""

from regard._frameworks import require

require("jax", __name__)

from regard.jax._attention import attention, explain
from regard.jax._drop_in import dot_product_attention

__all__ = ["attention", "dot_product_attention", "explain"]
