"""The names of `transformer_engine.jax.attention`."""

from regard.transformer_engine.jax._enums import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    ReorderStrategy,
    canonicalize_attn_mask_type,
)
from regard.transformer_engine.jax._fused_attn import fused_attn
from regard.transformer_engine.jax._reorder import (
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from regard.transformer_engine.jax._sequences import SequenceDescriptor

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVFormat",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "inverse_reorder_causal_load_balancing",
    "reorder_causal_load_balancing",
]
