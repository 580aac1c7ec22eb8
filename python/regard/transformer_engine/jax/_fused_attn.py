"""TransformerEngine's `fused_attn`, on `regard.jax.attention`."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from regard.jax import attention
from regard.transformer_engine.jax._enums import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    ReorderStrategy,
)
from regard.transformer_engine.jax._reorder import (
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from regard.transformer_engine.jax._sequences import SequenceDescriptor, visibility


def fused_attn(
    qkv: Sequence[Array],
    bias: Array | None,
    sequence_descriptor: SequenceDescriptor | Array | None,
    seed: Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int | None = 1,
    window_size: Sequence[int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Array | None = None,
    stripe_size: int | None = None,
    score_mod: Any = None,
    score_mod_bprop: Any = None,
    score_mod_tensors: Any = None,
    score_mod_bprop_tensors: Any = None,
) -> Array:
    """Attention with TransformerEngine's conventions. The result is [b, s, h, dim of v].

    Regard has no cap on segments, so any `max_segments_per_seq` will do. A sequence that is split over
    `context_parallel_axis` is gathered, whatever the strategy.

    Raises:
        ValueError: for the `score_mod*` arguments, which build cuDNN's graphs.
    """
    if any(x is not None for x in (score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors)):
        raise ValueError("score_mod and its kin must be None, since they build cuDNN's graphs")
    q, k, v = _unpacked(qkv, qkv_layout)
    rate = dropout_probability if is_training else 0.0
    balance: dict[str, Any] = {
        "strategy": ReorderStrategy.Striped if qkv_layout.is_thd() else ReorderStrategy.DualChunkSwap,
        "cp_size": _balanced_shards(context_parallel_axis, context_parallel_causal_load_balanced),
        "seq_dim": 1,
        "stripe_size": stripe_size,
    }
    if balance["cp_size"] > 1:
        if bias is not None:
            raise ValueError("bias must be None with context_parallel_causal_load_balanced")
        in_order = partial(jax.tree.map, partial(inverse_reorder_causal_load_balancing, **balance))
        q, k, v = in_order((q, k, v))
        if (
            isinstance(sequence_descriptor, SequenceDescriptor)
            and sequence_descriptor.segment_ids is not None
        ):
            sequence_descriptor = in_order(sequence_descriptor)

    out = attention(
        *(q, k, v),
        scale=scaling_factor,
        causal=attn_mask_type.is_causal(),
        window=_window(window_size),
        align="bottom_right" if attn_mask_type.is_bottom_right() else "top_left",
        bias=_bias(bias, attn_bias_type, scaling_factor),
        sinks=_sinks(softmax_offset, softmax_type, q.shape[2]),
        dropout_p=rate,
        rng_state=_key(seed) if rate else None,
        deterministic=os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0" or None,
        return_lse=False,
        **visibility(sequence_descriptor, attn_mask_type, qkv_layout, (len(q), q.shape[1], k.shape[1])),
    )
    if balance["cp_size"] > 1:
        out = reorder_causal_load_balancing(out, **balance)
    named: Array = checkpoint_name(out, context_checkpoint_name)
    return named


def _unpacked(qkv: Sequence[Array], layout: QKVLayout) -> Sequence[Array]:
    if len(qkv) != layout.arrays:
        raise ValueError(f"qkv has {len(qkv)} arrays; {layout.name} needs {layout.arrays}")
    if layout.is_separate():
        return qkv
    *alone, packed = qkv
    if packed.ndim != 5 or packed.shape[2] != 3 - len(alone):
        raise ValueError(
            f"qkv[-1] has shape {list(packed.shape)}; {layout.name} needs [b, s, {3 - len(alone)}, h, d]"
        )
    return [*alone, *jnp.unstack(packed, axis=2)]


def _balanced_shards(axis: str, balanced: bool) -> int:
    """The number of shards for which the caller has reordered the tokens, or 1 if they are in order."""
    mesh = jax.sharding.get_abstract_mesh()
    if axis in mesh.manual_axes and mesh.shape[axis] > 1:
        raise ValueError(f"context_parallel_axis is {axis!r}, which shard_map holds; it must not be manual")
    if not axis or not balanced or jax.device_count() == 1:
        return 1
    if axis not in mesh.shape:
        raise ValueError(f"context_parallel_axis is {axis!r}; it must be an axis of the mesh of jax.set_mesh")
    return int(mesh.shape[axis])


def _window(size: Sequence[int] | None) -> tuple[int | None, int | None] | None:
    if size is None:
        return None
    if len(size) != 2 or min(size) < -1:
        raise ValueError(f"window_size is {size}; it must be (left, right), with -1 for an open side")
    left, right = (None if side == -1 else side for side in size)
    return left, right


def _bias(bias: Array | None, kind: AttnBiasType, scale: float) -> Array | None:
    if (bias is None) != (kind is AttnBiasType.NO_BIAS):
        raise ValueError(f"attn_bias_type is {kind.name}, but bias is {'None' if bias is None else 'given'}")
    return jnp.asarray(bias, jnp.float32) * scale if kind is AttnBiasType.PRE_SCALE_BIAS else bias


def _sinks(offset: Array | None, kind: AttnSoftmaxType, heads: int) -> Array | None:
    if (offset is not None) != (kind is AttnSoftmaxType.LEARNABLE_SOFTMAX):
        raise ValueError(
            f"softmax_type is {kind.name}, but softmax_offset is {'None' if offset is None else 'given'}"
        )
    if offset is None:
        return jnp.zeros(heads, jnp.float32) if kind is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX else None
    if offset.shape != (1, heads, 1, 1):
        raise ValueError(f"softmax_offset has shape {list(offset.shape)}; it must be [1, {heads}, 1, 1]")
    return offset.reshape(heads)


def _key(seed: Array | None) -> Array:
    """A seed is any number of keys, of any kind, or their words. The first two words decide the mask."""
    if seed is None:
        raise ValueError("seed is None; dropout needs a JAX key")
    words = jax.random.key_data(seed) if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) else seed
    key: Array = jax.random.wrap_key_data(words.ravel()[:2].astype(jnp.uint32), impl="threefry2x32")
    return key
