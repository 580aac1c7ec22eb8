"""Regard as an attention implementation for Hugging Face transformers."""

from regard._frameworks import require

require("torch", __name__)
require("transformers", __name__)

from transformers import AttentionInterface, AttentionMaskInterface

from regard.transformers._attention import attention_forward
from regard.transformers._masks import create_mask

__all__ = ["register"]


def register() -> None:
    """Lets models be loaded with `attn_implementation="regard"`."""
    AttentionInterface.register("regard", attention_forward)
    AttentionMaskInterface.register("regard", create_mask)
