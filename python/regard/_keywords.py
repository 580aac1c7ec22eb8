"""The keywords that every binding's call takes. `regard.torch.attention` documents them."""

from collections.abc import Mapping
from typing import Any, Generic, TypedDict, TypeVar

from regard._options import Options, environment_flag, window_sides
from regard._tensors import INPUTS

Array = TypeVar("Array")
Window = tuple[int | None, int | None]


class Keywords(TypedDict, Generic[Array], total=False):
    """All but `return_lse`, which decides the type of the result."""

    layout: str
    scale: float | None
    causal: bool
    window: Window | None
    align: str | None
    mask: Array | None
    bias: Array | None
    alibi_slopes: Array | None
    softcap: float | None
    sinks: Array | None
    dropout_p: float
    rng_state: Array | None
    seqlens_q: Array | None
    seqlens_kv: Array | None
    cu_seqlens_q: Array | None
    cu_seqlens_kv: Array | None
    max_seqlen_q: int | None
    max_seqlen_kv: int | None
    segment_ids_q: Array | None
    segment_ids_kv: Array | None
    segment_pos_q: Array | None
    segment_pos_kv: Array | None
    page_table: Array | None
    deterministic: bool | None
    backend: str | None


def split_keywords(q: Any, k: Any, v: Any, keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options, and by name those of `INPUTS` that are given."""
    for name in keywords:
        if name not in Keywords.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    values = {name: value for name, value in keywords.items() if name in Options._fields}
    values["window_left"], values["window_right"] = window_sides(keywords.get("window"))
    if values.get("deterministic") is None:
        values["deterministic"] = environment_flag(b"REGARD_DETERMINISTIC")
    given = {name: keywords[name] for name in INPUTS if keywords.get(name) is not None}
    return Options(**values), {"q": q, "k": k, "v": v, **given}
