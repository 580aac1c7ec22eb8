"""The back end, as SGLang's model runner makes it."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.eagle_utils import TreeMaskMode, default_tree_mask_mode

from regard.sglang._batches import Batches
from regard.sglang._layers import Layers


class RegardBackend(Layers, AttentionBackend):
    verify_mask = None

    def __init__(self, runner: Any) -> None:
        pool = runner.token_to_kv_pool
        deterministic = get_exec().deterministic.enable_deterministic_inference
        trees = runner.spec_algorithm.is_ngram() or (get_spec().speculative_eagle_topk or 0) > 1
        for what, given in _unfit(runner, trees, deterministic).items():
            if given:
                raise NotImplementedError(f"--attention-backend regard does not take {what}")
        batches = Batches(
            runner.req_to_token_pool.req_to_token,
            runner.page_size,
            to_windowed=pool.translate_loc_from_full_to_swa if isinstance(pool, SWAKVPool) else None,
            trees=trees,
            full_masks=default_tree_mask_mode() == TreeMaskMode.FULL_MASK,
        )
        super().__init__(pool, batches, runner.use_mla_backend, deterministic)
        # SGLang reads these from a back end.
        self.req_to_token_pool, self.kv_index_translator = (
            runner.req_to_token_pool,
            runner.kv_index_translator,
        )
        self.max_context_len, self.kv_cache_dtype = runner.model_config.context_len, runner.kv_cache_dtype

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Allocates the drafts' mask once. For chains of drafts, it tells SGLang not to fill the mask."""
        self.verify_mask = maybe_create_verify_mask(
            is_draft_runner=False,
            skip_prefill=False,
            max_bs=max_bs,
            max_context_len=self.max_context_len,
            num_draft_tokens=get_spec().speculative_num_draft_tokens,
            device=self.batches.req_to_token.device,
            is_read=self.batches.trees,
        )


def _unfit(runner: Any, trees: bool, deterministic: bool) -> dict[str, Any]:
    """Each thing that the back end does not take, and whether this runner asks for it."""
    config, pools = runner.model_config, _plain_pools(runner.token_to_kv_pool)
    eight_bits = runner.kv_cache_dtype == torch.float8_e4m3fn and runner.dtype != torch.float32
    return {
        "a draft model; give it another --speculative-draft-attention-backend": runner.is_draft_worker,
        "an encoder-decoder model": config.is_encoder_decoder,
        "chunked local attention": config.is_local_attention_model,
        "a window that keeps the prompt": getattr(runner, "prefill_aware_swa", False),
        "a sliding window with trees of drafts": trees and (runner.sliding_window_size or 0) > 0,
        "context parallelism": get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled,
        "--enable-unified-memory": runner.kv_index_translator.is_translating,
        "SGLANG_ENABLE_METADATA_GLUE_GRAPH": envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH.get(),
        f"a cache in {runner.kv_cache_dtype} for a model in {runner.dtype}": (
            runner.kv_cache_dtype != runner.dtype and not eight_bits
        ),
        # A request's result depends on where its prompt is cut into chunks, which other requests decide.
        "--enable-deterministic-inference without --chunked-prefill-size -1": (
            deterministic and (get_schedule().chunked_prefill_size or 0) > 0
        ),
        **{
            f"a cache in a {type(pool).__name__}": type(pool) not in (MHATokenToKVPool, MLATokenToKVPool)
            for pool in pools
        },
        "a cache with block scales": any(getattr(pool, "is_quantized_kv_cache", False) for pool in pools),
    }


def _plain_pools(pool: Any) -> list[Any]:
    """The pools that hold keys and values, inside any pool that wraps them."""
    if type(pool) is SWAKVPool:
        return [pool.full_kv_pool, pool.swa_kv_pool]
    return [pool.full_kv_pool if type(pool) is HybridLinearKVPool else pool]
