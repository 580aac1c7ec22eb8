"""xformers' masks. Each describes a pattern, which is never built unless `materialize` is called."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from regard._arguments import Options
from regard.torch import weights
from regard.torch._launch import Tensors

Device = torch.device | str


class AttentionBias:
    """The masks' base class. By itself it hides nothing."""

    _bias: Tensor | None = None

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The dense tensor that this mask adds to the scores."""
        mask = self._visible(*shape[-2:]).to(device, dtype).log().expand(shape)
        return mask if self._bias is None else mask + self._bias

    def to(self, device: Device) -> Self:
        return self

    def _diagonal(self) -> Options:
        """Regard's options for this mask: causality, a window and the alignment."""
        return {}

    def _visible(self, queries: int, keys: int) -> Tensor:
        q, k = (torch.zeros(1, tokens, 1, 1, dtype=torch.float32, device="cpu") for tokens in (queries, keys))
        options = self._diagonal()
        window = options.pop("window_left", None), options.pop("window_right", None)
        return weights(q, k, window=window, **options)[0, 0] > 0


def _last_keys(window_size: int) -> Options:
    """A causal window as Regard's option. xformers' size includes the query's own key."""
    if window_size <= 0:
        raise ValueError(f"window_size is {window_size}; it must be positive")
    return {"window_left": window_size - 1}


class LowerTriangularMask(AttentionBias):
    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)

    def _diagonal(self) -> Options:
        return {"causal": True, "align": "top_left"}


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    _bias: Tensor

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Device) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _diagonal(self) -> Options:
        return {"causal": True, "align": "bottom_right"}


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def _diagonal(self) -> Options:
        return super()._diagonal() | _last_keys(self._window_size)


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def _diagonal(self) -> Options:
        return {"window_left": self.window_left, "window_right": self.window_right, "align": "bottom_right"}


@dataclass
class _SeqLenInfo:
    """One side's packed sequences."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Sequence[int], *, device: Device | None = None) -> Self:
        starts = list(accumulate(seqlens, initial=0))
        on_host = cls(
            torch.tensor(starts, dtype=torch.int32, device="cpu"), max(seqlens), min(seqlens), starts
        )
        return on_host.to(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)

    def to(self, device: Device) -> Self:
        to_gpu = torch.device(device).type == "cuda"
        source = self.seqstart.pin_memory() if to_gpu and self.seqstart.is_cpu else self.seqstart
        return replace(self, seqstart=source.to(device, non_blocking=to_gpu))

    def intervals(self) -> Iterable[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        self._require_fit("the tensor", x)
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        bounds = pairwise(self.seqstart_py[sequence] for sequence in accumulate(sizes, initial=0))
        parts = x[0].split([end - start for start, end in bounds])
        return [torch.unflatten(part, 0, (size, -1)) for part, size in zip(parts, sizes, strict=True)]

    def _require_fit(self, name: str, x: Tensor) -> None:
        shape = x.shape
        if shape[0] != 1 or shape[1] != self.seqstart_py[-1]:
            raise ValueError(
                f"{name} has shape {list(shape)}; the mask needs [1, {self.seqstart_py[-1]}, ...]"
            )


@dataclass
class BlockDiagonalMask(AttentionBias):
    """A batch of one holds several sequences, which do not see each other."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device | None = None
    ) -> Self:
        if kv_seqlen is not None and len(kv_seqlen) != len(q_seqlen):
            raise ValueError(
                f"kv_seqlen has {len(kv_seqlen)} lengths; it must have q_seqlen's {len(q_seqlen)}"
            )
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        return cls(
            queries, queries if kv_seqlen is None else _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        )

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """Packs batches of [batch, tokens, ...]. `split` undoes that."""
        return cls._of(tensors, tensors), _pack(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        values = None if tensors_v is None else _pack(tensors_v)
        return cls._of(tensors_q, tensors_k), _pack(tensors_q), _pack(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._blocks())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._blocks())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._blocks(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._blocks(), window_size)

    def to(self, device: Device) -> Self:
        return replace(self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device))

    @classmethod
    def _of(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Self:
        lengths = ([t.shape[1] for t in tensors for _ in range(len(t))] for tensors in (queries, keys))
        mask = cls.from_seqlens(*lengths, device=queries[0].device)
        return replace(mask, _batch_sizes=[len(tensor) for tensor in queries])

    def _blocks(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes

    def _pack_call(self, options: Options, tensors: Tensors) -> None:
        """Turns a batch of one into packed sequences."""
        queries, keys = self.q_seqinfo, self.k_seqinfo
        queries._require_fit("query", tensors["q"])
        keys._require_fit("key", tensors["k"])
        for name in "qkv":
            tensors[name] = tensors[name].squeeze(0)
        tensors["cu_seqlens_q"], tensors["cu_seqlens_kv"] = queries.seqstart, keys.seqstart
        options["layout"] = "thd"
        options["max_seqlen_q"], options["max_seqlen_kv"] = queries.max_seqlen, keys.max_seqlen

    def _visible(self, queries: int, keys: int) -> Tensor:
        block = super()._visible
        spans = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
        visible: Tensor = torch.block_diag(*(block(i[1] - i[0], j[1] - j[0]) for i, j in spans))
        return visible


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _diagonal(self) -> Options:
        return {"causal": True, "align": "top_left"}


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _diagonal(self) -> Options:
        return {"causal": True, "align": "bottom_right"}


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def _diagonal(self) -> Options:
        return super()._diagonal() | _last_keys(self._window_size)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def _diagonal(self) -> Options:
        return super()._diagonal() | _last_keys(self._window_size)
