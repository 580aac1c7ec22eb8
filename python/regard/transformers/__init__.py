"""Regard as an attention implementation for Hugging Face transformers."""

from regard._frameworks import require

require("torch", __name__)
require("transformers", __name__)

from transformers import AttentionInterface, AttentionMaskInterface

from regard.transformers._attention import attention_forward
from regard.transformers._batching import serve_batches
from regard.transformers._caches import check_prompts
from regard.transformers._context_parallel import context_parallel
from regard.transformers._masks import create_mask
from regard.transformers._models import NAME, check_models
from regard.transformers._passes import watch_passes

__all__ = ["context_parallel", "register"]


def register() -> None:
    """Lets models be loaded with `attn_implementation="regard"`."""
    if NAME not in AttentionInterface():
        check_models()
        watch_passes()
        check_prompts()
        serve_batches()
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, create_mask)
