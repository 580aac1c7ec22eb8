"""The options that FlashAttention-3 has and FlashAttention-2 does not, in terms of Regard's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._arguments import WIDEST_K
from regard.torch import attention
from regard.torch._attention import Keywords
from regard.torch._private import needs_dispatcher
from regard.torch._refusals import not_a_tensor
from regard.torch._scalars import is_integer, plain


class Extras(NamedTuple):
    """The options that change a call's tensors or results, and so are not plain keywords."""

    qv: Tensor | None
    attention_chunk: int
    return_lse: bool

    def check(self, q: Tensor, v: Tensor, keywords: Keywords) -> None:
        chunk = plain(self.attention_chunk)
        if not is_integer(chunk):
            raise TypeError(f"attention_chunk is {chunk!r}; it must be an integer")
        if chunk < 0:
            raise ValueError(f"attention_chunk is {chunk}; it must not be negative")
        if self.qv is None:
            return
        if not isinstance(self.qv, Tensor):
            raise not_a_tensor("qv", self.qv)
        if self.qv.device != q.device:
            raise ValueError(f"qv is on {self.qv.device}; it must be on {q.device}, as q is")
        expected = [*q.shape[:-1], v.shape[-1]]
        if list(self.qv.shape) != expected:
            raise ValueError(f"qv has shape {list(self.qv.shape)}; it must be {expected}")
        if v.shape[-1] + q.shape[-1] > WIDEST_K:
            raise ValueError(
                f"qv has head dim {v.shape[-1]} and q {q.shape[-1]}; their sum must be at most {WIDEST_K}"
            )
        if self.qv.dtype != q.dtype:
            raise TypeError(f"qv has type {self.qv.dtype}; it must be {q.dtype}, as q is")
        if keywords["k_descale"] is not keywords["v_descale"]:
            raise ValueError("qv makes v a part of the keys, so k_descale and v_descale must be one tensor")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> Any:
        if self.attention_chunk:
            keywords = {**keywords, **_chunks(self.attention_chunk, q, k, keywords)}
        if self.qv is not None:  # q·k + qv·v is one longer dot product, whose length sets the default scale
            q, k = torch.cat((self.qv, q), -1), _joined(v, k)
            v = k[..., : v.shape[-1]]
        try:
            return attention(q, k, v, return_lse=self.return_lse, **keywords)
        except ValueError as error:
            if self.attention_chunk and "must cover the longest sequence" in str(error):
                raise ValueError(
                    "with attention_chunk, max_seqlen_q and max_seqlen_k must cover the longest sequence"
                ) from error
            raise


def _joined(v: Tensor, k: Tensor) -> Tensor:
    """Concatenates v and k along the head dim. The two parts of one latent cache are joined with no copy."""
    if v.shape[:-1] != k.shape[:-1] or v.dtype != k.dtype:
        raise ValueError(f"v is {list(v.shape)} in {v.dtype}; with qv, all but its dim must be as k's")
    if not (k.requires_grad or v.requires_grad or needs_dispatcher((k, v))):
        alike = all(size == 1 or a == b for size, a, b in zip(k.shape, k.stride(), v.stride(), strict=True))
        follows = k.storage_offset() == v.storage_offset() + v.shape[-1] * v.stride(-1)
        if alike and follows and k.untyped_storage() is v.untyped_storage():
            return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat((v, k), -1)


def _chunks(size: int, q: Tensor, k: Tensor, keywords: Keywords) -> Keywords:
    """A query sees only the chunk of keys that its diagonal lies in, so each chunk is a segment."""
    queries, counts_q = _extent(q, "q", keywords)
    keys, counts_k = _extent(k, "kv", keywords)
    positions_q = torch.arange(queries, device=q.device) + (counts_k - counts_q)[:, None]
    positions_k = torch.arange(keys, device=q.device).expand(len(counts_k), keys)
    return {
        "segment_ids_q": (positions_q // size + 1).clamp(min=0),
        "segment_ids_kv": positions_k // size + 1,
        "segment_pos_q": positions_q,
        "segment_pos_kv": positions_k,
        "align": None,
    }


def _extent(x: Tensor, side: str, keywords: Keywords) -> tuple[int, Tensor]:
    """How many tokens a sequence may have, and how many each has."""
    starts, counts = keywords.get(f"cu_seqlens_{side}"), keywords.get(f"seqlens_{side}")
    if starts is not None:
        room, longest = x.shape[0], keywords[f"max_seqlen_{side}"]
        # The hint keeps the ids small. With a cache it is not trusted, or it could fail after the append.
        if is_integer(longest) and longest > 0 and keywords.get("page_table") is None:
            room = min(room, longest)
        return room, starts.diff() if counts is None else counts
    table = keywords.get("page_table") if side == "kv" else None
    room = x.shape[1] * (1 if table is None else table.shape[1])
    return room, torch.full(x.shape[:1], room, device=x.device) if counts is None else counts
