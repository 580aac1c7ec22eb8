"""TransformerEngine's Flax module, on `fused_attn`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array
from jax.typing import DTypeLike

from regard.transformer_engine.jax._enums import (
    AttnBiasType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    canonicalize_attn_mask_type,
    member_named,
)
from regard.transformer_engine.jax._fused_attn import fused_attn
from regard.transformer_engine.jax._sequences import SequenceDescriptor


class _SoftmaxOffset(linen.Module):
    """Holds the learnable sinks."""

    @linen.compact
    def __call__(self, heads: int) -> Any:
        zeros = linen.with_logical_partitioning(linen.initializers.zeros, (None, "nvte_head", None, None))
        return self.param("softmax_offset", zeros, (1, heads, 1, 1), jnp.float32)


class DotProductAttention(linen.Module):
    """Attention with TransformerEngine's fields and conventions.

    As there, the arrays decide the numbers of heads and the head dim. Logits are always in float32.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    dtype: DTypeLike | None = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: Sequence[int] | None = None
    max_segments_per_seq: int | None = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: str = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None

    @linen.compact
    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        sequence_descriptor: SequenceDescriptor | Array | None = None,
        bias: Array | None = None,
        *,
        deterministic: bool = False,
        mask: SequenceDescriptor | Array | None = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
    ) -> Array:
        """With a packed layout, `query` holds q, k and v, or `key` holds k and v."""
        if mask is not None and sequence_descriptor is not None:
            raise ValueError("mask must be None where sequence_descriptor is given")
        if self.dtype is not None and self.dtype != query.dtype:
            raise ValueError(
                f"dtype is {jnp.dtype(self.dtype)}; it must be None or the query's, {query.dtype}"
            )
        layout = member_named(QKVLayout, "qkv_layout", self.qkv_layout)
        bias_type = self.attn_bias_type or ("no_bias" if bias is None else "post_scale_bias")
        strategy = self.context_parallel_strategy.lower().replace("allgather", "all_gather")
        softmax_type, offset = AttnSoftmaxType.from_str(self.softmax_type), None
        if softmax_type is AttnSoftmaxType.LEARNABLE_SOFTMAX:
            # TransformerEngine's checkpoints keep the parameter under this module name.
            offset = _SoftmaxOffset(name="_FusedDotProductAttention_0")(query.shape[-2])
        drops = self.attention_dropout > 0 and not deterministic

        def batch_first(array: Array) -> Array:
            return array.swapaxes(0, 1) if self.transpose_batch_sequence else array

        qkv = [batch_first(array) for array in (query, key, value)[: layout.arrays]]
        sequences = sequence_descriptor if mask is None else mask
        if self.is_initializing():  # MaxText then gives one row of q, k and v, but describes a whole batch
            sequences = jax.tree.map(lambda array: array[: len(qkv[0])], sequences)
        out = fused_attn(
            qkv,
            None if bias is None else bias.astype(query.dtype),
            sequences,
            self.make_rng(self.dropout_rng_name) if drops else None,
            member_named(AttnBiasType, "attn_bias_type", bias_type),
            canonicalize_attn_mask_type(self.attn_mask_type),
            layout,
            softmax_type,
            query.shape[-1] ** -0.5 if self.scale_factor is None else self.scale_factor,
            self.attention_dropout,
            is_training=not deterministic,
            max_segments_per_seq=self.max_segments_per_seq,
            window_size=self.window_size,
            context_parallel_strategy=member_named(CPStrategy, "context_parallel_strategy", strategy),
            context_parallel_causal_load_balanced=self.context_parallel_causal_load_balanced,
            context_parallel_axis=self.context_parallel_axis,
            context_checkpoint_name=self.context_checkpoint_name,
            softmax_offset=offset,
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        return batch_first(out)
