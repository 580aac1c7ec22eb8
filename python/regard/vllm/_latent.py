"""The back end REGARD_MLA.

A request of few queries attends to the latent cache as it is. For a longer one, vLLM expands the keys and
values in chunks, and hands them to a separate prefill back end.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from regard._engines.steps import Scores, Step
from regard.torch import attention
from regard.vllm._abilities import Abilities, is_batch_invariant
from regard.vllm._layers import open_latent, store_latent


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    step: Step


class RegardMLAImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **keywords: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if keywords[name]:
                raise NotImplementedError(f"{name} is {keywords[name]}; REGARD_MLA takes none")
        super().__init__(**keywords)
        self.supports_quant_query_input = False
        config = get_current_vllm_config()
        self.scores = Scores(self.scale, deterministic=is_batch_invariant(config))
        if config.attention_config.mla_prefill_backend is None:  # the layer reads this setting next
            config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum["REGARD"]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # true only where the scale is 1, so it can be ignored
    ) -> None:
        if kv_cache.numel():
            store_latent(kv_c_normed, k_pe, kv_cache, slot_mapping, k_scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        cache = open_latent(kv_c_and_k_pe_cache, self.kv_lora_rank, layer._k_scale)
        step, causal = attn_metadata.decode.step, attn_metadata.causal
        out, *lse = self.scores.over_cache(q, cache, step, causal, lse=self.need_to_return_lse_for_decode)
        return out, lse[0].T if lse else None


class RegardMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 128  # vLLM lowers it to 1 for a cache that is split over ranks

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> DecodeMetadata:
        step = Step(query_start_loc_device, seq_lens_device, block_table_tensor, int(max_query_len))
        return DecodeMetadata(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, step)


class RegardMLABackend(Abilities, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "REGARD_MLA"

    @staticmethod
    def get_impl_cls() -> type[RegardMLAImpl]:
        return RegardMLAImpl

    @staticmethod
    def get_builder_cls() -> type[RegardMLAMetadataBuilder]:
        return RegardMLAMetadataBuilder


class RegardMLAPrefillBackend(MLAPrefillBackend):
    supported_dtypes = Abilities.supported_dtypes

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.options = {
            "layout": "thd",
            "scale": self.scale,
            "deterministic": is_batch_invariant(self.vllm_config),
        }

    @staticmethod
    def get_name() -> str:
        return "REGARD"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("output_scale is given, but REGARD does not quantize its output")
        starts, longest = self._prefill_metadata.query_start_loc, int(self._prefill_metadata.max_query_len)
        return attention(
            q, k, v, cu_seqlens_q=starts, cu_seqlens_kv=starts, max_seqlen_q=longest, max_seqlen_kv=longest,
            causal=True, out=out, return_lse=return_softmax_lse, **self.options,
        )  # fmt: skip

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        return attention(
            q, k, v, cu_seqlens_q=chunk.query_start_loc, cu_seqlens_kv=chunk.cu_seq_lens,
            max_seqlen_q=chunk.max_query_len, max_seqlen_kv=chunk.max_seq_len, out=out, return_lse=True,
            **self.options,
        )  # fmt: skip
