"""The function that a model's attention layers call. It turns their mask and keywords into options."""

from typing import Any

import torch
from torch import Tensor, nn

from regard.torch import attention, weights
from regard.torch._attention import attend_by_keywords
from regard.transformers._documents import from_offsets
from regard.transformers._lazy_mask import LazyMask
from regard.transformers._models import knows_only_eager

# If a model is called with this keyword, each layer calls its value, `attend(module, q, k, v, **options)`, in
# place of `attention`.
ATTEND = "regard_attend"

# Models pass many keywords that are not meant for attention, and those are ignored. The ones below do change
# attention. Most layers pass none of them, so one set test skips them all.
_REFUSED = ("head_mask", "block_indices")
_RARE = frozenset(
    (*_REFUSED, "output_attentions", "cu_seq_lens_q", "indices", "position_bias", "sinks", "deterministic")
)
# Options that mean the same in the packed layout, "thd".
_SAME_WHEN_PACKED = ("causal", "window", "sinks", "deterministic")


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    regard_precision: str | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, dim] and gives [batch, tokens, heads, dim], and the weights if asked."""
    if isinstance(attention_mask, LazyMask):
        options = attention_mask.options
    else:
        options = _without_lazy_mask(module, attention_mask, is_causal, sliding_window)
    if isinstance(sliding_window, (tuple, list)) and "window" not in options:
        options = options | {"window": tuple(None if side < 0 else side for side in sliding_window)}
    if s_aux is not None:
        others["sinks"] = s_aux
    if not _RARE.isdisjoint(others):
        options = _with_rare(dict(options), query, key, others)
    if query.shape[0] != key.shape[0]:
        batch = max(query.shape[0], key.shape[0])
        query, key, value = (tensor.expand(batch, -1, -1, -1) for tensor in (query, key, value))
    given: dict[str, Any] = {
        "layout": "bhsd",
        "align": "bottom_right",
        "scale": scaling,
        "dropout_p": dropout,
        "softcap": softcap,
        **options,
    }
    if regard_precision and query.itemsize == 2:
        given["precision"] = regard_precision
    if ATTEND in others:
        return others[ATTEND](module, query, key, value, **given).transpose(1, 2).contiguous(), None
    if others.get("output_attentions"):
        return _with_weights(query, key, value, given)
    if "cu_seqlens_q" in given:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return attention(query, key, value, **given | {"layout": "thd"})[None], None
    return attend_by_keywords(query, key, value, given).transpose(1, 2).contiguous(), None


def _with_weights(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The output and the softmax's weights, for `output_attentions=True`."""
    if given["dropout_p"]:  # both calls must drop the same weights
        given["rng_state"] = torch.randint(2**62, (2,), device=q.device)
    return attention(q, k, v, **given).transpose(1, 2).contiguous(), weights(q, k, **given).to(q.dtype)


def _without_lazy_mask(
    module: nn.Module, mask: Tensor | None, causal: bool | None, window: Any
) -> dict[str, Any]:
    """Options for a layer that gets an ordinary mask, or none.

    A 4-D mask alone decides what is visible. With no mask, or a 2-D padding mask, the layer's `is_causal` and
    `sliding_window` apply, as they do for FlashAttention.
    """
    if mask is not None and mask.ndim != 2:
        return {"mask" if mask.dtype == torch.bool else "bias": mask}
    causal = getattr(module, "is_causal", True) if causal is None else causal
    options: dict[str, Any] = {"causal": causal and not knows_only_eager(type(module).__module__)}
    if isinstance(window, int):
        options["window"] = (window - 1, window - 1)
    if mask is not None:
        options["mask"] = mask[:, None, None].bool()
    return options


def _with_rare(options: dict[str, Any], q: Tensor, k: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """Adds the options for the keywords in `_RARE`, or refuses them."""
    for name in _REFUSED:
        if given.get(name) is not None and given[name] is not False:
            raise ValueError(f'{name} is not available with attn_implementation="regard"; use "eager"')
    if (sinks := given.get("sinks")) is not None:
        if sinks.ndim != 1:
            raise ValueError(
                'a sink for each query is not available with attn_implementation="regard"; use "eager"'
            )
        options["sinks"] = sinks
    if given.get("deterministic"):
        options["deterministic"] = True
    if (bias := given.get("position_bias")) is not None:
        options["bias"] = options["bias"] + bias if "bias" in options else bias
    if (indices := given.get("indices")) is not None:
        options["mask"] = _selected(indices, k.shape[2]) & options.get("mask", True)
    return options if given.get("cu_seq_lens_q") is None else options | _own_offsets(options, q, k, given)


def _own_offsets(options: dict[str, Any], q: Tensor, k: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """Options for the `cu_seq_lens_*` that a layer passes itself, such as those of a vision tower's windows.

    One row runs as a packed call. Several rows, or a mask, bias or weights that are indexed by place in the
    row, need segment ids instead.
    """
    starts_q, starts_kv = given["cu_seq_lens_q"].to(q.device), given["cu_seq_lens_k"].to(k.device)
    needs_rows = given.get("output_attentions") or any(name not in _SAME_WHEN_PACKED for name in options)
    if q.shape[0] == k.shape[0] == 1 and not needs_rows:
        return {"cu_seqlens_q": starts_q, "cu_seqlens_kv": starts_kv}
    return {
        "segment_ids_q": from_offsets(starts_q, q.shape[0], q.shape[2], q.device).ids,
        "segment_ids_kv": from_offsets(starts_kv, k.shape[0], k.shape[2], k.device).ids,
    }


def _selected(indices: Tensor, keys: int) -> Tensor:
    """A boolean mask from sparse attention's key lists, [batch, (heads,) queries, count], padded with -1."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    selected = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    return selected.scatter(-1, indices.long().clamp(-1, keys) % (keys + 1), True)[..., :keys]
