"""TransformerEngine's attention for PyTorch."""

from regard._frameworks import require

require("torch", __name__)

from regard.transformer_engine.pytorch.attention import DotProductAttention

__all__ = ["DotProductAttention"]
