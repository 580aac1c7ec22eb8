"""Regard as an attention implementation for Hugging Face transformers."""

from functools import partial

from regard._arguments import PRECISIONS, choice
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


def register(*, precision: str | None = None) -> None:
    """Lets models be loaded with `attn_implementation="regard"`.

    From now on, every such model in float16 or bfloat16 passes `precision` to its attention.
    """
    choice("precision", precision, PRECISIONS)
    if NAME not in AttentionInterface():
        check_models()
        watch_passes()
        check_prompts()
        serve_batches()
    AttentionInterface.register(
        NAME, partial(attention_forward, regard_precision=precision) if precision else attention_forward
    )
    AttentionMaskInterface.register(NAME, create_mask)
