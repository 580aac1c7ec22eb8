"""FlashAttention-2's functions, with its signatures and conventions. Only the import changes.

Tensors are [batch, tokens, heads, dim], or [tokens, heads, dim] for the varlen functions. Causal masks and
windows end at the bottom right, -1 leaves a side of a window open, and a softcap of 0 or less is none.
"""

from regard._frameworks import require

require("torch", __name__)

from regard.flash_attn._install import VERSION, install
from regard.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]
__version__ = VERSION
