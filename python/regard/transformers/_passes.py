"""Finds a forward pass's packed documents in the model's own arguments.

transformers lets a mask function see `position_ids` only when there is no cache and no padding, and never
lets it see `cu_seq_lens_q`. Many models pass neither to their layers. So each model's `forward` is wrapped.
"""

import inspect
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from regard.transformers._caches import check_cache, mark_cache
from regard.transformers._documents import Documents, from_offsets, from_positions
from regard.transformers._lazy_mask import is_prepared
from regard.transformers._models import unmaskable_layers, uses_regard
from regard.transformers._windows import pack_windows

OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Pass(NamedTuple):
    """A running call of a model's `forward`, whose tokens may be packed."""

    model: PreTrainedModel
    arguments: dict[str, Any]
    takes_positions: bool
    documents: Documents


_thread = threading.local()


def current_pass() -> Pass | None:
    """The pass of the innermost running model, or None if its tokens cannot be packed."""
    return getattr(_thread, "current", None)


def watch_passes() -> None:
    """Wraps every model class, present and future, since a model can change its attention at any time."""
    base: Any = PreTrainedModel
    init_subclass = base.__init_subclass__.__func__

    def init_and_watch(cls: Any, /, **keywords: Any) -> None:
        init_subclass(cls, **keywords)
        _watch(cls)

    base.__init_subclass__ = classmethod(init_and_watch)
    for cls in _descendants(PreTrainedModel):
        _watch(cls)


def _descendants(cls: Any) -> set[type]:
    return {descendant for child in cls.__subclasses__() for descendant in (child, *_descendants(child))}


def _watch(cls: Any) -> None:
    pack_windows(cls)
    if "forward" in vars(cls):
        cls.forward = _watched(cls.forward)


def _watched(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward` to publish its documents to `create_mask`, and to raise if no mask took them."""
    names = tuple(inspect.signature(forward).parameters)[1:]

    def watched(model: PreTrainedModel, /, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        check_cache(model, given)
        outer = current_pass()
        documents = _find_documents(model, given, outer)
        if documents is None and outer is None:
            return forward(model, *arguments, **keywords)
        new = documents if outer is None or outer.documents is not documents else None
        if new is not None and (kind := unmaskable_layers(model.config)):
            new.refuse(f"{type(model).__name__}'s {kind} layers would mix them; pad them instead")
        if documents is not None and keywords.get("cu_seq_lens_q") is not None:
            # The masks will carry the offsets. As keywords they would also reach a vision tower's layers.
            keywords = {name: value for name, value in keywords.items() if name not in OFFSETS}
        _thread.current = (
            None if documents is None else Pass(model, given, "position_ids" in names, documents)
        )
        try:
            result = forward(model, *arguments, **keywords)
        finally:
            _thread.current = outer
        if new is not None:
            if not new.kept_apart:
                new.refuse(_why_no_mask(model, given))
            mark_cache(new, given, result)
        return result

    watched.__code__ = watched.__code__.replace()  # Dynamo's recompile limit is per code object
    return wraps(forward)(watched)


def _find_documents(model: PreTrainedModel, given: dict[str, Any], outer: Pass | None) -> Documents | None:
    """The documents of this call. A sub-model that gets as many tokens as `outer` inherits its documents."""
    positions = given.get("position_ids")
    offsets = given.get("cu_seq_lens_q")
    if outer is None and offsets is None and (not isinstance(positions, Tensor) or positions.shape[-1] == 1):
        return None
    if (ids := given.get("input_ids")) is not None and isinstance(ids, Tensor) and ids.ndim == 2:
        tokens = ids
    elif (embeddings := given.get("inputs_embeds")) is not None and embeddings.ndim == 3:
        tokens = embeddings
    else:
        return None
    batch, length = tokens.shape[:2]
    if outer is not None and outer.documents.ids.shape == (batch, length):
        return outer.documents
    if not uses_regard(model.config):
        return None
    if offsets is not None:
        return from_offsets(offsets, batch, length, tokens.device)
    padding = given.get("attention_mask")
    if not isinstance(positions, Tensor) or positions.shape[-1] != length or is_prepared(padding):
        return None
    real = None if padding is None else padding[:, -length:].to(positions.device, bool)
    return from_positions(positions, real, batch)


def _why_no_mask(model: PreTrainedModel, given: dict[str, Any]) -> str:
    if is_prepared(given.get("attention_mask")):
        return "both cu_seq_lens_q and a 4-D attention_mask say what is visible; give only one"
    return f"{type(model).__name__} does not ask transformers for a mask of these tokens; pad them instead"
