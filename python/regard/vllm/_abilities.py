"""What both back ends declare that they support. vLLM refuses any other configuration itself."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

_EIGHT_BITS = ("fp8", "fp8_e4m3")


class Abilities:
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_EIGHT_BITS]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(not current_platform.is_cuda() or capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        if kv_cache_dtype in (None, "auto", str(dtype).removeprefix("torch.")):
            return None
        if kv_cache_dtype in _EIGHT_BITS and dtype != torch.float32:
            return None
        return f"a {kv_cache_dtype} cache for a model in {dtype} not supported"


def is_batch_invariant(config: VllmConfig) -> bool:
    """Whether VLLM_BATCH_INVARIANT is set. It raises if Regard cannot honour that.

    With `deterministic`, a request's result depends on its own query and key counts. Chunked prefill and
    prefix caching let other requests change those counts.
    """
    if not envs.VLLM_BATCH_INVARIANT:
        return False
    if config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching:
        raise ValueError(
            "batch invariance with Regard needs --no-enable-chunked-prefill and --no-enable-prefix-caching"
        )
    return True
