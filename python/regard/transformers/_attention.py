"""The function that a model's attention layers call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regard.torch import attention
from regard.torch._attention import Keywords
from regard.transformers._masks import Pattern
from regard.transformers._models import knows_only_eager

# Models also pass keywords that are not meant for attention. These are, and Regard has no such thing.
_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices")


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Pattern | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim] and gives [batch, tokens, heads, dim]."""
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{name} is not available with attn_implementation="regard"; use "eager"')
    q, k, v = query, key, value
    if q.shape[0] != k.shape[0]:
        q, k, v = (tensor.expand(max(q.shape[0], k.shape[0]), -1, -1, -1) for tensor in (q, k, v))

    if attention_mask is None and knows_only_eager(getattr(module, "config", None)):
        attention_mask = Pattern()
    elif attention_mask is None or attention_mask.ndim == 2:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        attention_mask = _implied_pattern(attention_mask, causal, sliding_window)
    keywords = _visibility(attention_mask, position_bias)
    keywords.update({"layout": "bhsd", "scale": scaling, "dropout_p": dropout, "softcap": softcap})
    keywords.update({"sinks": others.get("sinks") if s_aux is None else s_aux})
    keywords.update({"deterministic": others.get("deterministic") or None})
    if others.get("cu_seq_lens_q") is not None:
        keywords["segment_ids_q"] = _segment_ids(others["cu_seq_lens_q"], q)
        keywords["segment_ids_kv"] = _segment_ids(others["cu_seq_lens_k"], k)
    elif _may_be_flattened(attention_mask, q, k, others):
        ids = 1 + (others["position_ids"] == 0).cumsum(1)
        keywords["segment_ids_q"] = keywords["segment_ids_kv"] = ids
    return attention(q, k, v, **keywords).transpose(1, 2).contiguous(), None


def _implied_pattern(padding: Any, causal: bool, sliding_window: int | None) -> Pattern:
    """Without a finished mask, the layer's own settings apply, as they do for FlashAttention."""
    side = None if sliding_window is None else sliding_window - 1
    return Pattern(causal, side, side, key_mask=None if padding is None else padding[:, None, None].bool())


def _visibility(mask: Tensor | Pattern, bias: Tensor | None) -> Keywords:
    if isinstance(mask, Pattern):
        return {
            "causal": mask.causal,
            "window": (mask.left, mask.right),
            "segment_ids_q": mask.segment_ids,
            "segment_ids_kv": mask.segment_ids,
            "mask": mask.key_mask,
            "bias": bias,
        }
    if mask.dtype == torch.bool:
        return {"mask": mask, "bias": bias}
    return {"bias": mask if bias is None else mask + bias}


def _may_be_flattened(mask: Tensor | Pattern, q: Tensor, k: Tensor, others: Mapping[str, Any]) -> bool:
    """Whether this may be one row of documents that only their positions keep apart.

    transformers' masks look for them only without a cache, but its FlashAttention always does.
    """
    positions = others.get("position_ids")
    return (
        isinstance(mask, Pattern)
        and (mask.causal and mask.key_mask is None and mask.segment_ids is None)
        and others.get("use_cache") is not False
        and isinstance(positions, Tensor)
        and positions.shape == (q.shape[0], q.shape[2]) == (1, k.shape[2])
    )


def _segment_ids(starts: Tensor, tokens: Tensor) -> Tensor:
    """`starts` counts through the rows of the batch. Tokens after the last sequence are padding."""
    batch, _, length, _ = tokens.shape
    places = torch.arange(batch * length, device=tokens.device)
    ids = torch.searchsorted(starts.to(tokens.device).contiguous(), places, right=True)
    return (ids % len(starts)).view(batch, length)
