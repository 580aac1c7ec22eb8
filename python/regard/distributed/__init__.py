"""Attention over one sequence that is split over the ranks of a `torch.distributed` group."""

from regard._frameworks import require

require("torch", __name__)

from regard.distributed._attention import attention
from regard.distributed._split import shard, unshard

__all__ = ["attention", "shard", "unshard"]
