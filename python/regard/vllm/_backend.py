"""The back end REGARD, for all layers but those of latent attention."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group, get_dcp_world_size_and_rank
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from regard._engines.steps import Cache
from regard.torch import WorkList
from regard.vllm._abilities import Abilities, is_batch_invariant
from regard.vllm._layers import Layer, Metadata

_LARGEST_HEAD = 512


class RegardImpl(Layer, AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config = get_current_vllm_config()
        self.scores = self.scores._replace(deterministic=is_batch_invariant(config))
        self.combine = (
            dcp_a2a_lse_reduce if config.parallel_config.dcp_comm_backend == "a2a" else cp_lse_ag_out_rs
        )
        # Under decode context parallelism a rank holds scattered keys without their positions, which windows
        # and ALiBi need. And `attend` needs the step's new k and v, which the last two kinds of layer lack.
        unfit = {
            "a sliding window": self.scores.reach is not None,
            "ALiBi": self.scores.alibi_slopes is not None,
            "cross-attention": self.attn_type == AttentionType.ENCODER_DECODER,
            "a cache shared between layers": self.kv_sharing_target_layer_name is not None,
        }
        for name, given in unfit.items():
            if given and self.has_cache and self.dcp_world_size > 1:
                raise NotImplementedError(f"REGARD does not take {name} with decode context parallelism")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, step: Metadata, out: Tensor) -> None:
        if self.dcp_world_size == 1:
            self.scores.over_cache(q, cache, step, step.causal, out)
            return
        # Decode context parallelism. All ranks' query heads attend to this rank's share of the old keys.
        # This rank's own heads then attend to the new keys and the sinks, and the two parts are merged.
        group = get_dcp_group()
        all_heads = group.all_gather(q.contiguous(), dim=1)
        share, share_lse = self.scores._replace(sinks=None).over_cache(
            all_heads, cache, step, False, lse=True
        )
        old, old_lse = self.combine(share, share_lse.T, group, return_lse=True)
        new, new_lse = self.scores.over_new_tokens(q, k, v, step, step.causal, lse=True)
        merge_attn_states(out, old, old_lse.T.contiguous(), new, new_lse)


class RegardMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.ranks, self.rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self.supports_draft_decode_metadata_update = self.ranks == 1
        if self.ranks > 1:
            room = max(
                vllm_config.scheduler_config.max_num_seqs,
                vllm_config.compilation_config.max_cudagraph_capture_size or 0,
            )
            self.local_lengths = torch.zeros(room, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        step = Metadata.of(common_attn_metadata)
        if self.ranks > 1:
            old = (step.lengths - step.starts.diff()).clamp(min=0)
            run = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
            local = get_dcp_local_seq_lens(old, self.ranks, self.rank, run)
            step.lengths = self.local_lengths[: len(local)].copy_(local)
        return step

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        metadata.work_list = WorkList()


class RegardBackend(Abilities, AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "REGARD"

    @staticmethod
    def get_impl_cls() -> type[RegardImpl]:
        return RegardImpl

    @staticmethod
    def get_builder_cls() -> type[RegardMetadataBuilder]:
        return RegardMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= _LARGEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        _, use_mla, *_ = others
        if use_mla:
            return "a model with latent attention needs --attention-backend REGARD_MLA"
        return super().supports_combination(head_size, dtype, kv_cache_dtype, *others)
