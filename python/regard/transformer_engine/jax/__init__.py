"""TransformerEngine's attention for JAX: `attention` has the function, and `flax` the module."""

from regard._frameworks import require

require("jax", __name__)
