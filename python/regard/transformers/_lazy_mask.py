"""What a model hands to its layers in place of a mask."""

from typing import Any

import torch
from torch import Tensor

from regard.torch._private import outside_dispatch_modes

# fmt: off
_METADATA = frozenset((
    "__get__", "__set__", "__len__", "dim", "ndimension", "size", "numel", "stride", "storage_offset",
    "element_size", "get_device", "untyped_storage", "data_ptr",
    "is_contiguous", "is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference",
))
# fmt: on
_WRITES = frozenset(["__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"])
_VIEWS = frozenset(["__getitem__", "view", "reshape", "squeeze", "select", "narrow", "transpose", "diagonal"])


class LazyMask(Tensor):
    """Stands for eager attention's additive mask, [batch, 1, queries, keys], without storing its elements.

    It holds the `options` of `attention` that hide the same keys. If a model computes with the mask, the
    elements are built for that one operation. If it writes to the mask or takes a view, they are built and
    kept.
    """

    options: dict[str, Any]
    blank: Tensor  # one element, expanded to the mask's shape, which answers queries for metadata

    # `__torch_function__` sees every property as `__get__`, and takes it for metadata. These need elements.
    T = property(lambda mask: _elements(mask).T)
    mT = property(lambda mask: _elements(mask).mT)  # noqa: N815
    data = property(lambda mask: _elements(mask))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = function.__name__, keywords or {}
        mask = arguments[0] if arguments else None
        if isinstance(mask, LazyMask):
            if name in _METADATA:
                return function(mask.blank, *arguments[1:], **keywords)
            if name in ("contiguous", "detach"):
                return mask
            if name == "to":
                like = torch.empty((), dtype=mask.dtype, device=mask.device).to(*arguments[1:], **keywords)
                if like.is_floating_point():
                    return _converted(mask, like)
            if name == "__getitem__" and "bias" not in mask.options and _takes_last_queries(arguments[1]):
                return _last_queries(mask, arguments[1][2])
            # A write through a view must reach the mask too, so from here on the mask keeps its elements.
            if name in _WRITES or name in _VIEWS or (name.endswith("_") and not name.endswith("__")):
                mask.options = {"bias": _elements(mask)}
        return function(*_spelled_out(arguments), **{key: _spelled_out(keywords[key]) for key in keywords})


def lazy_mask(shape: tuple[int, ...], dtype: torch.dtype, device: Any, options: dict[str, Any]) -> LazyMask:
    blank = torch.empty_strided(shape, (0, 0, 0, 0), dtype=dtype, device=device)
    if type(blank) is Tensor:
        mask = blank.as_subclass(LazyMask)
    else:  # torch.export's fake tensors cannot change their class
        with outside_dispatch_modes():
            mask = LazyMask()
    mask.options, mask.blank = options, blank
    return mask


def is_prepared(mask: Any) -> bool:
    """Whether the mask is more than 2-D padding, such as 4-D. It then decides alone what is visible."""
    return mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)


def is_callers_own(mask: Any) -> bool:
    """Whether the caller prepared the mask. `generate` prepares lazy ones itself, for a static cache."""
    masks = mask.values() if isinstance(mask, dict) else [mask]
    return is_prepared(mask) and not any(isinstance(one, LazyMask) for one in masks)


def _converted(mask: LazyMask, like: Tensor) -> LazyMask:
    """The mask with the type and device of `like`. A model spread over devices moves it for each layer."""
    options = {
        name: value.to(like if name == "bias" else like.device) if isinstance(value, Tensor) else value
        for name, value in mask.options.items()
    }
    return lazy_mask(mask.shape, like.dtype, like.device, options)


def _takes_last_queries(index: Any) -> bool:
    """Whether the index is `[:, :, n:]`, as in layers that compute only the last tokens' logits."""
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return False
    return all(
        isinstance(part, slice) and part.stop is None and part.step is None and (axis == 2 or not part.start)
        for axis, part in enumerate(index)
    )


def _last_queries(mask: LazyMask, queries: slice) -> LazyMask:
    """The mask of the last queries. Its diagonal is aligned at the bottom right, so the band is unchanged."""
    options = dict(mask.options)
    if "segment_ids_q" in options:
        options["segment_ids_q"] = options["segment_ids_q"][:, queries]
    if "mask" in options and options["mask"].shape[2] > 1:
        options["mask"] = options["mask"][:, :, queries]
    batch, _, count, keys = mask.shape
    count = torch.empty(count, device="meta")[queries].shape[0]
    return lazy_mask((batch, 1, count, keys), mask.dtype, mask.device, options)


def _spelled_out(value: Any) -> Any:
    """Replaces each `LazyMask` in an argument by its elements."""
    if type(value) in (list, tuple):
        return type(value)([_spelled_out(part) for part in value])
    return _elements(value) if isinstance(value, LazyMask) else value


def _elements(mask: LazyMask) -> Tensor:
    """The dense additive mask: 0 where a key is visible, and the type's minimum elsewhere."""
    options, (_, _, queries, keys) = mask.options, mask.shape
    if "bias" in options:
        return options["bias"]  # type: ignore[no-any-return]
    end = options["seqlens_kv"][0] if "seqlens_kv" in options else keys
    i = torch.arange(-queries, 0, device=mask.device)[:, None] + end
    j = torch.arange(keys, device=mask.device)
    left, right = options.get("window", (None, None))
    visible = torch.ones(mask.shape, dtype=torch.bool, device=mask.device) & options.get("mask", True)
    if left is not None:
        visible &= j >= i - left
    if right is not None or options.get("causal"):
        visible &= j <= i + (right or 0)
    if "segment_ids_q" in options:
        visible &= options["segment_ids_q"][:, None, :, None] == options["segment_ids_kv"][:, None, None]
    return torch.where(visible, visible.new_zeros((), dtype=mask.dtype), torch.finfo(mask.dtype).min)
