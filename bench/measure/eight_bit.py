"""Forward with 8-bit products: on e4m3 inputs, and on bfloat16 ones that Regard rounds itself."""

from functools import partial

import torch

from bench.measure.expected import require_close
from bench.measure.timing import median_seconds
from bench.measure.workloads import W, Workload
from bench.records import Record
from regard.torch import attention

_E4M3 = torch.float8_e4m3fn
WORKLOADS = [
    *(
        W(
            f"fp8/d{d}-s{s // 1024}k{'-causal' * causal}",
            16384 // s,
            s,
            2048 // d,
            d,
            causal=causal,
            dtype=_E4M3,
        )
        for d in (64, 128, 256)
        for s in (4096, 16384)
        for causal in (False, True)
    ),
    W("fp8/d128-s128k-causal", 1, 131072, 2, 128, causal=True, dtype=_E4M3),
    W("quantized/image", 1, 4608, 24, 128),
    W("quantized/video", 1, 32760, 12, 128),
    W("quantized/prefill", 1, 16384, 32, 128, kv_heads=8, causal=True),
]


def time_in_8_bits(w: Workload, device: str) -> Record:
    q, k, v = (
        torch.randn(w.batch, w.seq_q, heads, w.dim, device=device).to(w.dtype)
        for heads in (w.heads, w.kv_heads, w.kv_heads)
    )
    forward = partial(attention, q, k, v, causal=w.causal, precision=None if w.dtype == _E4M3 else "8bit")
    in_16_bits = attention(*(t.bfloat16() for t in (q, k, v)), causal=w.causal)
    require_close(forward(), in_16_bits, 6e-2)
    pairs = w.batch * w.heads * w.seq_q * ((w.seq_q + 1) / 2 if w.causal else w.seq_q)
    timed = {"work": 4 * w.dim * pairs, "seconds": median_seconds({"regard": forward}, device)}
    return {"sizes": w.sizes(), "passes": {"forward": timed}}
