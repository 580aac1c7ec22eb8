"""The workloads on which Regard is measured, and their inputs."""

import random
from dataclasses import dataclass, field, replace

import torch


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    seq_q: int
    heads: int
    dim: int
    seq_kv: int = 0  # 0: as seq_q
    kv_heads: int = 0  # 0: as heads
    dim_v: int = 0  # 0: as dim
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: int = 0  # keys that a causal query sees, itself included; 0: all
    bias: str = ""  # 11ss, 1hss, b1ss or bhss
    learned_bias: bool = False
    padding_mask: bool = False  # a dense boolean [b,1,s,s] mask, as model code builds it
    alibi: bool = False
    softcap: float = 0.0
    sinks: bool = False
    dropout: float = 0.0
    mean_document: int = 0  # packs documents of about this length into the one row
    segment_ids: bool = False  # Regard gets the documents as ids; its peers get offsets
    page: int = 0  # Regard gets K and V in shuffled pages of this size; its peers get them whole
    deterministic: bool = False
    backward: bool = True
    backend: str | None = None  # the one that Regard must use

    def __post_init__(self) -> None:
        for name, default in (("seq_kv", self.seq_q), ("kv_heads", self.heads), ("dim_v", self.dim)):
            if not getattr(self, name):
                object.__setattr__(self, name, default)

    def sizes(self) -> str:
        tokens = f"{self.seq_q}" if self.seq_q == self.seq_kv else f"{self.seq_q}/{self.seq_kv}"
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        dim = f"{self.dim}" if self.dim == self.dim_v else f"{self.dim}/{self.dim_v}"
        return f"{self.batch}, {tokens}, {heads}, {dim}" + ", causal" * self.causal


W = Workload
GPU = [
    W(f"dense/d{d}-s{s // 1024}k{'-causal' * causal}", 16384 // s, s, 2048 // d, d, causal=causal)
    for d in (64, 128, 256)
    for s in (1024, 4096, 16384)
    for causal in (False, True)
] + [
    W("model/llama-gqa", 2, 8192, 32, 128, kv_heads=8, causal=True),
    W("model/mla-192-128", 1, 8192, 32, 192, dim_v=128, causal=True),
    W("model/packed-long", 1, 32768, 32, 128, kv_heads=8, causal=True, mean_document=2048),
    W("model/packed-short", 1, 32768, 16, 64, mean_document=256),
    W("model/segments", 1, 32768, 32, 128, kv_heads=8, causal=True, mean_document=2048, segment_ids=True),
    W("model/window-4k", 1, 16384, 32, 128, kv_heads=8, causal=True, window=4096),
    W("model/vit-d72", 64, 729, 16, 72),
    W("repeatable/causal", 4, 4096, 16, 128, causal=True, deterministic=True),
    W("repeatable/full", 4, 4096, 16, 128, deterministic=True),
    W("repeatable/gqa", 2, 8192, 32, 128, kv_heads=8, causal=True, deterministic=True),
    W("option/dropout-bert", 32, 512, 16, 64, dropout=0.1),
    W("option/dropout-gpt", 4, 4096, 16, 128, causal=True, dropout=0.1),
    W("option/bias-1hss-learned", 16, 1024, 16, 64, bias="1hss", learned_bias=True),
    W("option/bias-pair-learned", 256, 384, 8, 32, bias="1hss", learned_bias=True),
    W("option/bias-bhss-learned", 4, 2048, 16, 64, bias="bhss", learned_bias=True),
    W("option/bias-b1ss", 4, 4096, 16, 128, bias="b1ss"),
    W("option/bias-11ss", 4, 4096, 16, 128, bias="11ss"),
    W("option/boolean-mask", 8, 4096, 16, 128, padding_mask=True),
    W("option/alibi", 4, 4096, 16, 128, causal=True, alibi=True),
    W("option/softcap", 2, 4096, 16, 256, kv_heads=8, causal=True, softcap=5.0),
    W("option/sinks-window", 2, 8192, 64, 64, kv_heads=8, causal=True, window=128, sinks=True),
    W("option/float32", 4, 2048, 16, 64, dtype=torch.float32),
    W("tiny/windows-64", 1024, 64, 8, 32, bias="1hss", learned_bias=True),
    W("tiny/windows-144", 512, 144, 12, 32, bias="1hss", learned_bias=True),
    W("tiny/frames-16", 4096, 16, 8, 64),
    W("tiny/frames-25-causal", 2048, 25, 16, 72, causal=True),
    W("tiny/cross-77", 16, 4096, 10, 64, seq_kv=77),
    W("decode/b32-8k", 32, 1, 32, 128, seq_kv=8192, kv_heads=8, backward=False),
    W("decode/b32-8k-paged", 32, 1, 32, 128, seq_kv=8192, kv_heads=8, page=16, backward=False),
    W("decode/b1-128k", 1, 1, 32, 128, seq_kv=131072, kv_heads=8, backward=False),
    W("decode/b128-1k", 128, 1, 32, 128, seq_kv=1024, kv_heads=8, backward=False),
]
TILE = [replace(w, name=w.name.replace("dense/", "tile/"), backend="tile") for w in GPU if "dense/" in w.name]
# Lengths, head counts and head dims that lie between those above.
PLAIN_BETWEEN = [
    W("between/d32", 16, 1111, 16, 32),
    W("between/d64-s577", 24, 577, 16, 64),
    W("between/d64-s2049", 7, 2049, 25, 64, causal=True),
    W("between/d80", 8, 2047, 32, 80, causal=True),
    W("between/d96", 5, 3001, 32, 96, causal=True),
    W("between/d128-s1537", 11, 1537, 24, 128),
    W("between/d128-gqa", 6, 2500, 28, 128, kv_heads=4, causal=True),
    W("between/d160", 8, 1999, 8, 160),
    W("between/d192", 4, 3333, 12, 192, causal=True),
    W("between/d256-gqa", 5, 3071, 8, 256, kv_heads=4, causal=True),
]
BETWEEN = [
    *PLAIN_BETWEEN,
    W("between/cross-226", 16, 1024, 20, 64, seq_kv=226),
    W("between/repeatable-d64", 9, 1500, 20, 64, deterministic=True),
    W("between/repeatable-d128", 5, 3001, 20, 128, causal=True, deterministic=True),
    W("between/dropout-s197", 64, 197, 12, 64, dropout=0.1),
    W("between/dropout-s1025", 12, 1025, 25, 64, causal=True, dropout=0.1),
    W("between/dropout-d96", 5, 3001, 20, 96, causal=True, dropout=0.1),
    W("between/bias-learned", 24, 577, 12, 64, bias="1hss", learned_bias=True),
    W("between/bias-d80", 5, 3000, 20, 80, bias="b1ss"),
    W("between/boolean-mask", 6, 3001, 20, 96, padding_mask=True),
]
TILE_BETWEEN = [replace(w, name=f"tile-{w.name}", backend="tile") for w in PLAIN_BETWEEN]
SHORT = [
    replace(w, backend="short")
    for w in (
        W("short/frames-16", 4096, 16, 8, 64),
        W("short/windows-49", 1337, 49, 8, 32, bias="1hss", learned_bias=True),
        W("short/windows-64", 1024, 64, 8, 32, bias="1hss", learned_bias=True),
        W("short/windows-144", 512, 144, 12, 32, bias="1hss", learned_bias=True),
        W("short/frames-81", 404, 81, 8, 64),
        W("short/wide-49", 334, 49, 8, 128),
        W("short/patches-197", 332, 197, 8, 32),
        W("short/cross-77", 8, 4096, 8, 40, seq_kv=77),
    )
]
CPU = [
    workload
    for tag, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16))
    for workload in (
        W(f"{tag}/bert", 4, 512, 12, 64, dtype=dtype),
        W(f"{tag}/causal-2k", 1, 2048, 8, 128, dtype=dtype, causal=True),
        W(f"{tag}/whisper", 1, 1500, 8, 64, dtype=dtype),
        W(f"option/dropout-{tag}", 2, 512, 12, 64, dtype=dtype, dropout=0.1),
        W(f"option/bias-{tag}", 2, 512, 12, 64, dtype=dtype, bias="1hss", learned_bias=True),
        W(f"option/window-{tag}", 1, 2048, 8, 64, dtype=dtype, causal=True, window=128),
        W(f"decode/{tag}", 2, 1, 32, 128, seq_kv=8192, kv_heads=8, dtype=dtype, backward=False),
    )
]
AVX2 = [
    replace(w, name="avx2/" + w.name.removeprefix("float32/")) for w in CPU if w.name.startswith("float32/")
]


@dataclass
class Inputs:
    """Random tensors for one workload; q, k, v and dout are [batch, seq, heads, dim]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor
    bias: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    cu_seqlens: torch.Tensor | None = None
    documents: list[int] = field(default_factory=list)

    def leaves(self) -> list[torch.Tensor]:
        tensors = (self.q, self.k, self.v, self.bias, self.sinks)
        return [t for t in tensors if t is not None and t.requires_grad]


def document_lengths(total: int, mean: int) -> list[int]:
    rng = random.Random(total + mean)
    lengths: list[int] = []
    while (left := total - sum(lengths)) > 0:
        lengths.append(min(left, 2 + int(rng.expovariate(1 / mean))))
    return lengths


def make_inputs(w: Workload, device: str) -> Inputs:
    torch.manual_seed(0)

    def normal(*shape: int, grad: bool = w.backward, dtype: torch.dtype = w.dtype) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)

    x = Inputs(
        q=normal(w.batch, w.seq_q, w.heads, w.dim),
        k=normal(w.batch, w.seq_kv, w.kv_heads, w.dim),
        v=normal(w.batch, w.seq_kv, w.kv_heads, w.dim_v),
        dout=normal(w.batch, w.seq_q, w.heads, w.dim_v, grad=False),
    )
    if w.bias:
        lead = (w.batch if w.bias[0] == "b" else 1, w.heads if w.bias[1] == "h" else 1)
        x.bias = normal(*lead, w.seq_q, w.seq_kv, grad=w.learned_bias)
    if w.padding_mask:
        lengths = torch.linspace(w.seq_kv / 4, w.seq_kv, w.batch, device=device).long()
        keys = torch.arange(w.seq_kv, device=device)
        causal = keys[: w.seq_q, None] >= keys
        x.mask = (causal & (keys < lengths[:, None, None]))[:, None].contiguous()
    if w.alibi:
        x.slopes = 2 ** (-8 * torch.arange(1, w.heads + 1, device=device) / w.heads)
    if w.sinks:
        x.sinks = normal(w.heads, dtype=torch.float32)
    if w.mean_document:
        x.documents = document_lengths(w.seq_q, w.mean_document)
        x.cu_seqlens = torch.tensor([0, *x.documents], device=device).cumsum(0).int()
    return x


def visible_pairs(w: Workload, x: Inputs) -> int:
    """Query-key pairs that no mask hides, summed over batch and heads."""
    if x.mask is not None:
        return int(x.mask.sum()) * w.heads

    def pairs(seq_q: int, seq_kv: int) -> int:
        if not w.causal:
            return seq_q * seq_kv
        return sum(min(i + 1, w.window or seq_kv) for i in range(seq_kv - seq_q, seq_kv))

    per_head = sum(pairs(n, n) for n in x.documents) or w.batch * pairs(w.seq_q, w.seq_kv)
    return per_head * w.heads


def work(w: Workload, x: Inputs, phase: str) -> int:
    """The floating-point operations of one pass; or for decode, the bytes of k and v."""
    if not w.backward:
        return x.k.nbytes + x.v.nbytes
    width = w.dim + w.dim_v if phase == "forward" else 3 * w.dim + 2 * w.dim_v
    return 2 * width * visible_pairs(w, x)
