"""FlashAttention-3's functions, with its signatures and conventions. Only the import changes.

They are FlashAttention-2's, but with no dropout or ALiBi, and with an lse of -inf where a query sees no key.
`pack_gqa`, `sm_margin` and `scheduler_metadata` only tune FlashAttention's kernels, and change nothing here.
"""

from regard._frameworks import require

require("torch", __name__)

from regard.flash_attn_interface._functions import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)
from regard.flash_attn_interface._kvcache import flash_attn_with_kvcache, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
