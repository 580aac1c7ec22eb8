"""The orders of tokens that give each shard of a causal sequence the same work."""

from typing import Any

import numpy as np
from jax import Array

from regard.transformer_engine.jax._enums import ReorderStrategy


def reorder_causal_load_balancing(
    tensor: Array, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> Array:
    """Puts the tokens of each of `cp_size` shards together."""
    return tensor.take(_order(tensor.shape[seq_dim], strategy, cp_size, stripe_size), seq_dim)


def inverse_reorder_causal_load_balancing(
    tensor: Array, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> Array:
    """Puts the tokens back in their order."""
    return tensor.take(_order(tensor.shape[seq_dim], strategy, cp_size, stripe_size).argsort(), seq_dim)


def _order(tokens: int, strategy: ReorderStrategy, shards: int, stripe: int | None) -> np.ndarray[Any, Any]:
    striped = strategy is ReorderStrategy.Striped
    if stripe is not None and (not striped or stripe < 1):
        raise ValueError(
            f"stripe_size is {stripe}; it must be None, or positive with ReorderStrategy.Striped"
        )
    if shards == 1:
        return np.arange(tokens)
    width = (stripe or 1) if striped else 2
    if tokens % (shards * width):
        raise ValueError(
            f"the sequence has {tokens} tokens; {strategy.name} needs a multiple of {shards * width}"
        )
    if striped:  # shards take stripes in turn
        return np.arange(tokens).reshape(-1, shards, width).swapaxes(0, 1).ravel()
    early, late = np.arange(tokens).reshape(2, shards, -1)  # each shard takes a chunk from both ends
    return np.stack([early, late[::-1]], 1).ravel()
