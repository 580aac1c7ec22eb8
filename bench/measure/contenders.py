"""Regard and its peers, each as a function from a workload to a call that returns [b, s, h, d]."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from bench.measure.workloads import Inputs, Workload
from regard.torch import attention

Call = Callable[[], Tensor]
Contender = Callable[[Workload, Inputs], Call]


class Unsupported(Exception):
    """This contender has no way to run the workload."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def regard(w: Workload, x: Inputs) -> Call:
    options: dict[str, Any] = {
        "causal": w.causal,
        "window": (w.window - 1, 0) if w.window else None,
        "bias": x.bias,
        "mask": x.mask,
        "alibi_slopes": x.slopes,
        "softcap": w.softcap,
        "sinks": x.sinks,
        "dropout_p": w.dropout,
        "deterministic": w.deterministic,
        "backend": w.backend,
    }
    options = {name: v for name, v in options.items() if isinstance(v, Tensor) or v}
    device = x.q.device
    if w.page:
        order = torch.randperm(w.batch * w.seq_kv // w.page, device=device)
        k, v = (t.view(len(order), w.page, w.kv_heads, -1)[order] for t in (x.k, x.v))
        table = order.argsort().int().view(w.batch, -1)
        lengths = torch.full((w.batch,), w.seq_kv, device=device, dtype=torch.int32)
        return lambda: attention(x.q, k, v, page_table=table, seqlens_kv=lengths, **options)
    if w.segment_ids:
        ids = 1 + torch.repeat_interleave(torch.tensor(x.documents, device=device)).int()[None]
        options |= {"segment_ids_q": ids, "segment_ids_kv": ids}
    if w.segment_ids or not x.documents:
        return lambda: attention(x.q, x.k, x.v, **options)
    longest = max(x.documents)
    options |= {"cu_seqlens_q": x.cu_seqlens, "cu_seqlens_kv": x.cu_seqlens}
    options |= {"max_seqlen_q": longest, "max_seqlen_kv": longest, "layout": "thd"}
    return lambda: attention(x.q.squeeze(0), x.k.squeeze(0), x.v.squeeze(0), **options).unsqueeze(0)


def sdpa(w: Workload, x: Inputs, backends: list[SDPBackend]) -> Call:
    require(not (w.softcap or w.sinks or x.documents))
    mask = x.bias if x.mask is None else x.mask
    keys = torch.arange(w.seq_kv, device=x.q.device)
    if w.window:
        mask = (keys[:, None] >= keys) & (keys[:, None] - keys < w.window)
    if x.slopes is not None:
        mask = (-x.slopes[:, None, None] * (keys[:, None] - keys).abs()).to(w.dtype)[None]

    def call() -> Tensor:
        with sdpa_kernel(backends):
            q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
            out = F.scaled_dot_product_attention(
                q, k, v, mask, w.dropout, w.causal and not w.window, enable_gqa=w.heads != w.kv_heads
            )
        return out.transpose(1, 2)

    return call


def flash2(w: Workload, x: Inputs) -> Call:
    """FlashAttention-2 as PyTorch ships it."""
    if not (w.window or x.documents):
        return sdpa(w, x, [SDPBackend.FLASH_ATTENTION])
    require(not (w.sinks or w.softcap))
    cu, longest = x.cu_seqlens, max(x.documents, default=w.seq_q)
    window = {"window_size_left": w.window - 1, "window_size_right": 0} if w.window else {}

    def call() -> Tensor:
        q, k, v = (t.squeeze(0) if x.documents else t for t in (x.q, x.k, x.v))
        out, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, cu, cu, longest, longest, 0.0, w.causal, False, **window
        )
        return cast(Tensor, out).view_as(x.dout)

    return call


def flash3(w: Workload, x: Inputs) -> Call:
    """FlashAttention-3, where it is installed."""
    import flash_attn_interface as fa3

    require(not (w.bias or w.padding_mask or w.alibi or w.sinks or w.dropout))
    require(w.backward and w.dtype != torch.float32)  # for decode, cuDNN is at the memory limit
    options: dict[str, Any] = {"causal": w.causal, "softcap": w.softcap, "deterministic": w.deterministic}
    options["window_size"] = (w.window - 1, 0) if w.window else (-1, -1)
    if not x.documents:
        return lambda: fa3.flash_attn_func(x.q, x.k, x.v, **options)
    cu, longest = x.cu_seqlens, max(x.documents)
    return lambda: fa3.flash_attn_varlen_func(
        x.q.squeeze(0), x.k.squeeze(0), x.v.squeeze(0), cu, cu, longest, longest, **options
    ).unsqueeze(0)


def block_mask(w: Workload, x: Inputs) -> BlockMask | None:
    if not (w.causal or w.padding_mask or x.documents):
        return None
    document = torch.repeat_interleave(torch.tensor(x.documents or [w.seq_q], device=x.q.device))

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if x.mask is not None:
            return x.mask[b, 0, i, j]
        keep = i >= j if w.causal else j >= 0
        if w.window:
            keep = keep & (i - j < w.window)
        return keep & (document[i] == document[j]) if x.documents else keep

    batch = w.batch if w.padding_mask else None
    return create_block_mask(visible, batch, None, w.seq_q, w.seq_kv, device=x.q.device)


def flex(w: Workload, x: Inputs) -> Call:
    """Compiled FlexAttention. The time to build its block mask is not counted."""
    require(not (w.dropout or w.name.startswith("dense/")))
    torch._dynamo.reset()
    torch._functorch.config.donated_buffer = False
    blocks = block_mask(w, x)

    def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if w.softcap:
            s = w.softcap * torch.tanh(s / w.softcap)
        if x.slopes is not None:
            s = s - x.slopes[h] * (i - j)
        if x.bias is not None:
            s = s + x.bias[b if w.bias[0] == "b" else 0, h if w.bias[1] == "h" else 0, i, j]
        return s

    @torch.compile(dynamic=False)
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if x.sinks is None:
            return flex_attention(q, k, v, score, blocks, enable_gqa=True).transpose(1, 2)
        out, lse = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_lse=True)
        return (out * torch.sigmoid(lse - x.sinks[:, None])[..., None]).to(q.dtype).transpose(1, 2)

    return lambda: attend(x.q, x.k, x.v)


PEERS: dict[str, Contender] = {
    "cudnn": partial(sdpa, backends=[SDPBackend.CUDNN_ATTENTION]),
    "flash2": flash2,
    "flash3": flash3,
    "efficient": partial(sdpa, backends=[SDPBackend.EFFICIENT_ATTENTION]),
    "flex": flex,
    "hopper": lambda w, x: regard(replace(w, backend="hopper"), x),
    "torch": partial(sdpa, backends=[SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
}
