"""Decides what is visible, once for each mask of a forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, masking_utils
from transformers.utils.import_utils import is_tracing

from regard.transformers._documents import Documents, chunks
from regard.transformers._lazy_mask import LazyMask, lazy_mask
from regard.transformers._models import has_convolutions, has_relative_positions, is_scaled_by_place
from regard.transformers._passes import Pass, current_pass
from regard.transformers._rule import Rule, read_rule

_CAUSAL = Rule(right=0)
_CROSS_ATTENTION_INPUTS = ("encoder_hidden_states", "cross_attention_states")


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,  # a tensor, with a static cache
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: PreTrainedConfig | None = None,
    use_vmap: bool = False,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    **_: Any,
) -> LazyMask:
    """transformers' mask function for Regard. The result is never None, which would make each layer guess.

    The mask takes linear memory if `read_rule` understands `mask_function`, and is dense otherwise.
    """
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real is not None and real.shape[1] > kv_length:
        real = real[:, kv_offset : kv_offset + kv_length]
    packed = _packed_pass(config, batch_size, q_length)
    # Dropping a padding mask that hides nothing takes a device sync. A decoding step only pays for one where
    # transformers' SDPA path would too.
    look_for_padding = q_length > 1 or (
        allow_is_causal_skip and (local_size is None or kv_length < local_size)
    )
    if look_for_padding and not _read_flags(real, None if packed is None else packed.documents):
        real = None
    documents = None if packed is None or config is None else _take_documents(packed, config, q_offset)

    if mask_function is masking_utils.causal_mask_function:
        rule: Rule | None = _CAUSAL
    else:
        rule = None if use_vmap else read_rule(mask_function)  # only custom functions set use_vmap
    start = q_offset - kv_offset  # the first query's place among the keys
    options = None if rule is None else _band(rule, start + q_length, batch_size, kv_length, device)
    if rule is not None and rule.documents is not None:
        documents = rule.documents if documents is None else documents + rule.documents
    if rule is not None and rule.chunk is not None:
        if isinstance(q_offset, Tensor) or q_offset > 0:
            options = None
        else:
            rows = _after_left_padding(real, batch_size, q_length, device)
            documents = chunks(rows if documents is None else rows + documents, rule.chunk)

    if options is None:
        visible = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        options = {"mask": visible}
    elif real is not None:
        options["mask"] = real[:, None, None]
    if documents is not None:
        ids = documents.to(device) + 1
        options["segment_ids_q"] = ids
        options["segment_ids_kv"] = ids if kv_length == q_length else _in_cache(ids, start, kv_length)
    return lazy_mask((batch_size, 1, q_length, kv_length), dtype, device, options)


def _packed_pass(config: PreTrainedConfig | None, batch: int, length: int) -> Pass | None:
    """The running pass, if this mask is for its tokens and they may be packed."""
    running = current_pass()
    if running is None or running.documents.ids.shape != (batch, length):
        return None
    own = running.model.config
    return running if type(config) in (type(own), type(own.get_text_config())) else None


def _read_flags(real: Tensor | None, documents: Documents | None) -> bool:
    """Whether any key may be padding. The same device sync turns `documents.several` into a bool."""
    several = None if documents is None else documents.several
    if real is None and not isinstance(several, Tensor):
        return False
    if is_tracing(several if real is None else real):
        return real is not None
    if documents is None or not isinstance(several, Tensor):
        return real is not None and not real.all()
    if real is None:
        documents.several = bool(several)
        return False
    documents.several, unpadded = torch.stack([several.to(real.device), real.all()]).tolist()
    return not unpadded


def _take_documents(running: Pass, config: PreTrainedConfig, cached: int | Tensor) -> Tensor | None:
    """The documents' ids, or None for one in each row. Raises if a mask cannot keep the documents apart."""
    documents, arguments, name = running.documents, running.arguments, type(running.model).__name__
    documents.kept_apart = True
    if documents.several is False:
        return None
    if config.is_encoder_decoder or any(arguments.get(key) is not None for key in _CROSS_ATTENTION_INPUTS):
        reason = f"nothing says which keys of {name}'s cross-attention are whose; pad them instead"
    elif has_convolutions(running.model, config):
        reason = f"{name}'s convolutions would mix them; pad them instead"
    elif is_scaled_by_place(config, documents.ids.shape[1]):
        reason = f"{name} scales queries by their place in so long a row; pad them instead"
    elif not running.takes_positions and not has_relative_positions(config):
        reason = f"{name} takes no position_ids, so its positions would run on; pad them instead"
    elif arguments.get("position_ids") is None and not has_relative_positions(config):
        reason = f"{name} has absolute positions; give position_ids that restart with each document"
    else:
        documents.refuse("nothing says whose the cached tokens are; start from an empty cache", cached != 0)
        return documents.ids if isinstance(cached, Tensor) or cached == 0 else None
    documents.refuse(reason)
    return None


def _band(
    rule: Rule, end: int | Tensor, batch: int, kv_length: int, device: torch.device | str
) -> dict[str, Any] | None:
    """Options for the rule's bounds, where the last query's diagonal is at key `end - 1`.

    Returns None if options cannot express them.
    """
    options: dict[str, Any] = {}
    if rule.left is None and rule.right is None:
        return options
    if rule.right == 0:
        options["causal"] = True
    if rule.left is not None or rule.right != 0:
        options["window"] = (rule.left, rule.right)
    if not isinstance(end, Tensor) and end == kv_length:
        return options
    if rule.right != 0 or (not isinstance(end, Tensor) and end > kv_length):
        return None
    # A static cache, whose last slots are unused.
    lengths = end.expand(batch) if isinstance(end, Tensor) else torch.full((batch,), end, device=device)
    return options | {"seqlens_kv": lengths}


def _in_cache(ids: Tensor, start: int | Tensor, kv_length: int) -> Tensor:
    """The ids of a static cache's slots. Those before `start` get the first query's, and unused ones 0."""
    queries = torch.arange(kv_length, device=ids.device) - start
    return ids[:, queries.clamp(0, ids.shape[1] - 1)] * (queries < ids.shape[1])


def _after_left_padding(real: Tensor | None, batch: int, length: int, device: torch.device | str) -> Tensor:
    """Each row as two documents: its left padding, and the rest."""
    if real is None:
        return torch.zeros(batch, length, dtype=torch.long, device=device)
    return real[:, :length].cumsum(1).clamp(max=1)
