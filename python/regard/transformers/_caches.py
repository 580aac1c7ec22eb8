"""Refuses to continue from a cache of packed documents, since a cache records no documents."""

from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin

from regard.transformers._documents import Documents, from_positions, refuse_where
from regard.transformers._lazy_mask import is_callers_own
from regard.transformers._models import uses_regard

_MARK = "_holds_packed_documents"  # an attribute of the cache, so that copies of the cache keep it
_CONTINUED = (
    "new tokens would see every document that a packed pass left in the cache; "
    "give each prompt a padded row, or use generate_batch"
)


def _cache_among(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, Cache):
            return value
    return None


def check_cache(model: Any, given: dict[str, Any]) -> None:
    """Before a pass, raises if the cache holds packed documents. Only a marked cache costs a device sync."""
    cache = _cache_among(given.values())
    packed = getattr(cache, _MARK, False)
    if packed is False or not uses_regard(model.config) or is_callers_own(given.get("attention_mask")):
        return
    refuse_where(packed & (cache.get_seq_length() != 0), _CONTINUED)
    setattr(cache, _MARK, False)


def mark_cache(documents: Documents, given: dict[str, Any], result: Any) -> None:
    """After a pass, marks the cache, given or returned, if the pass had packed documents."""
    if documents.several is False:
        return
    results = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else ()
    cache = _cache_among([*given.values(), *results])
    if cache is None:
        return
    if torch.compiler.is_compiling() and cache.is_compileable:
        # The mark would be an output of the compiled graph, which a CUDA graph's next replay overwrites.
        documents.refuse(_CONTINUED)
    else:
        setattr(cache, _MARK, documents.several)


def check_prompts() -> None:
    """Makes `generate` refuse a packed prompt.

    For a static cache `generate` builds the masks itself, so the forward pass would not see the documents.
    """
    base: Any = GenerationMixin
    generate = base.generate

    @wraps(generate)
    def check_and_generate(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        positions, padding = keywords.get("position_ids"), keywords.get("attention_mask")
        if isinstance(positions, Tensor) and uses_regard(model.config) and not is_callers_own(padding):
            real = None if padding is None else padding[:, -positions.shape[-1] :].to(positions.device, bool)
            batch = positions.shape[-2] if real is None else len(real)
            from_positions(positions, real, batch).refuse(_CONTINUED)
        return generate(model, *arguments, **keywords)

    base.generate = check_and_generate
