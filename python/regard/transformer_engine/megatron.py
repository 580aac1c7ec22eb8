"""A `core_attention` for the layer specs of Megatron-Core, in place of its `TEDotProductAttention`."""

# mypy: disable-error-code="import-untyped"

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.distributed import ProcessGroup

from regard.transformer_engine.pytorch import DotProductAttention
from regard.transformer_engine.pytorch._sequences import Mask

__all__ = ["TEDotProductAttention"]

_PACKED_TYPES = {"no_mask": "padding", "causal": "padding_causal"}


class TEDotProductAttention(DotProductAttention):
    """With `qk_clip` or `log_max_attention_logit`, `current_max_attn_logits` is a running maximum."""

    _sums_offset_gradient = False  # Megatron sums the gradients of all parameters itself

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        num_splits: int | None = None,
        cp_comm_type: str | None = "p2p",
        pg_collection: Any = None,
    ) -> None:
        for name in ("fp8_dot_product_attention", "fp8_multi_head_attention"):
            if getattr(config, name):
                raise ValueError(f"config.{name} is set, but Regard does not train in FP8")
        windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        ring = "hcp" if cp_comm_type == "a2a+p2p" else "cp"
        super().__init__(
            config.num_attention_heads,
            config.kv_channels if k_channels is None or v_channels is None else (k_channels, v_channels),
            config.num_query_groups,
            config.attention_dropout if attention_dropout is None else attention_dropout,
            attn_mask_type=attn_mask_type.name,
            window_size=config.window_size if windowed else None,
            sequence_parallel=config.sequence_parallel,
            tp_size=config.tensor_model_parallel_size,
            get_rng_state_tracker=get_cuda_rng_tracker if get_cuda_rng_tracker().is_initialized() else None,
            tp_group=_group(pg_collection, "tp"),
            layer_number=layer_number,
            attention_type=attention_type,
            cp_group=_group(pg_collection, ring) if config.context_parallel_size > 1 else None,
            cp_comm_type=cp_comm_type or "p2p",
            softmax_scale=softmax_scale,
            softmax_type=config.softmax_type,
            return_max_logit=config.qk_clip or config.log_max_attention_logit,
        )
        if config.context_parallel_size > 1 and self.cp_group is None:
            raise ValueError(f"context_parallel_size is {config.context_parallel_size}, but it has no group")
        self.config = config
        self.deterministic |= config.deterministic_mode or config.batch_invariant_mode
        self.current_max_attn_logits: Tensor | None = None

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Mask,
        attn_mask_type: Any,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        num_splits: int | None = None,
    ) -> Tensor:
        name, packed = attn_mask_type.name, packed_seq_params
        layout, sequences = self.qkv_format, ()
        if packed is not None:
            if packed.cp_group is not None or packed.local_cp_size is not None:
                self._follow(packed.cp_group, packed.local_cp_size)
            layout = packed.qkv_format or layout
            sequences = (  # type: ignore[assignment]
                *(packed.cu_seqlens_q, packed.cu_seqlens_kv),
                *(packed.cu_seqlens_q_padded, packed.cu_seqlens_kv_padded),
                *(packed.max_seqlen_q, packed.max_seqlen_kv),
            )
        if layout == "thd":
            name = _PACKED_TYPES.get(name, name)
        elif name == "padding" and isinstance(attention_mask, Tensor) and attention_mask.shape[-2] > 1:
            name = "arbitrary"  # the mask that Megatron's unfused attention takes
        result = super().forward(
            query,
            key,
            value,
            attention_mask,
            layout,
            *sequences,
            attn_mask_type=name,
            core_attention_bias_type="no_bias" if attention_bias is None else "post_scale_bias",
            core_attention_bias=attention_bias,
        )
        if not isinstance(result, tuple):
            return result
        out, largest = result
        earlier = self.current_max_attn_logits
        self.current_max_attn_logits = largest if earlier is None else torch.maximum(earlier, largest)
        return out

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        state = self.state_dict(keep_vars=True) if self.softmax_type == "learnable" else {}
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups
        )

    def _follow(self, group: ProcessGroup | None, ranks: int | None) -> None:
        """A packed batch may name its own context-parallel group."""
        if group is None and ranks != 1:
            raise ValueError(f"local_cp_size is {ranks}; it must be 1 where cp_group is None")
        self.cp_group = group


_GLOBAL_GROUPS = {
    "tp": parallel_state.get_tensor_model_parallel_group,
    "cp": parallel_state.get_context_parallel_group,
    "hcp": parallel_state.get_hierarchical_context_parallel_groups,
}


def _group(collection: Any, name: str) -> Any:
    return _GLOBAL_GROUPS[name](check_initialized=False) if collection is None else getattr(collection, name)
