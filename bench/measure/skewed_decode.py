"""Decode for a batch of very uneven lengths, against a paged cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench.measure.expected import Expected
from bench.measure.timing import median_seconds
from bench.measure.workloads import Inputs, Workload
from bench.records import Record
from regard.torch import attention

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16


def skewed_decode(lengths: Sequence[int], device: str) -> Record:
    pages = [-(-length // PAGE) for length in lengths]
    q = torch.randn(len(lengths), 1, HEADS, DIM, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, sum(pages), PAGE, KV_HEADS, DIM, dtype=torch.bfloat16, device=device)
    owned = torch.randperm(sum(pages), device=device).int().split(pages)
    table = torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True)
    seqlens = torch.tensor(lengths, dtype=torch.int32, device=device)

    def decode() -> Tensor:
        return attention(q, k, v, page_table=table, seqlens_kv=seqlens)

    for n in (0, len(lengths) - 1):
        alone = Workload("", 1, 1, HEADS, DIM, seq_kv=lengths[n], kv_heads=KV_HEADS, backward=False)
        keys, values = (cache[owned[n]].flatten(0, 1)[None, : lengths[n]] for cache in (k, v))
        Expected(alone, Inputs(q[None, n], keys, values, q[None, n])).check([decode()[None, n]])
    seconds = median_seconds({"regard": decode}, device)["regard"]
    return {"bytes": 2 * sum(lengths) * k[0, 0].nbytes, "seconds": seconds}
