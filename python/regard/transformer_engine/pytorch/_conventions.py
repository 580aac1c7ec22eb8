"""TransformerEngine's mask types, windows, biases and packed inputs, in Regard's terms."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from regard._arguments import Options, Window, choice
from regard.torch._launch import Tensors
from regard.torch._private import needs_dispatcher


class MaskType(NamedTuple):
    name: str
    padding: bool
    causal: bool
    bottom_right: bool | None
    """None leaves the diagonal to `bottom_right_diagonal`."""


_MASK_TYPES = {
    row[0]: MaskType(*row)
    for row in (
        ("no_mask", False, False, None),
        ("arbitrary", False, False, None),
        ("padding", True, False, None),
        ("causal", False, True, False),
        ("padding_causal", True, True, False),
        ("causal_bottom_right", False, True, True),
        ("padding_causal_bottom_right", True, True, True),
    )
}


def mask_type(name: str) -> MaskType:
    if name not in _MASK_TYPES:
        name = name.replace(",", "_").replace("causal_padding", "padding_causal")
        choice("attn_mask_type", name, tuple(_MASK_TYPES))
    return _MASK_TYPES[name]


def window(size: Sequence[int] | None, kind: MaskType) -> Window:
    """`window_size` as Regard's window. A causal type sets the right side itself, so that is left open."""
    if size is None:
        return None, None
    if len(size) == 2:
        left, right = size
        if left == -1 and right in (-1, 0):
            if right == 0 and not kind.causal:
                warnings.warn(f"window_size (-1, 0) is no window with {kind.name!r}", stacklevel=2)
            return None, None
        if left >= 0 and (kind.causal or right >= 0):
            return left, None if kind.causal else right
    raise ValueError(
        f"window_size is {size}; it must be (-1, -1), (-1, 0) or two sides that are not negative"
    )


def score_terms(
    kind: str, bias: Tensor | None, slopes: Tensor | None, q: Tensor, options: Options
) -> Tensors:
    """Regard's `bias` or `alibi_slopes` for a `core_attention_bias_type`."""
    choice("core_attention_bias_type", kind, ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi"))
    if slopes is not None and kind != "alibi":
        raise ValueError(f"core_attention_bias_type is {kind!r}, but alibi_slopes is given")
    if (bias is None) != (kind in ("no_bias", "alibi")):
        state = "None" if bias is None else "given"
        raise ValueError(f"core_attention_bias_type is {kind!r}, but core_attention_bias is {state}")
    if kind == "pre_scale_bias" and "softcap" in options:
        raise ValueError("softcap is given with a pre_scale_bias, but Regard adds a bias only after the cap")
    if bias is not None:
        return {"bias": bias.float() * options["scale"] if kind == "pre_scale_bias" else bias}
    if slopes is None and kind == "alibi":
        slopes = (_default_slopes if needs_dispatcher(()) else _kept_slopes)(q.shape[-2], q.device)
    return {} if slopes is None else {"alibi_slopes": slopes}


def _default_slopes(heads: int, device: torch.device) -> Tensor:
    """ALiBi's slopes for the largest power of two up to `heads`, then every second one of the next power."""
    power = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return torch.tensor([2 ** (-4 * step / power) for step in steps], dtype=torch.float32, device=device)


# The cached slopes are made outside inference mode, so that a later backward can save them.
_kept_slopes = cache(torch.inference_mode(False)(_default_slopes))


def unpacked(separate: Sequence[Tensor | None], qkv: Tensor | None, kv: Tensor | None, axis: int) -> Tensors:
    """Views of q, k and v. `separate` holds the three as they were given."""
    choice("qkv_interleave_dim", axis, (-3, -2))
    name, packed, alone = ("qkv_layer", qkv, 0) if kv is None else ("kv_layer", kv, 1)
    given = [tensor for tensor in separate[:alone] if tensor is not None]
    extra = any(tensor is not None for tensor in separate[alone:]) or (alone and qkv is not None)
    if packed is None or extra or len(given) != alone:
        raise ValueError(
            "give query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer alone"
        )
    if packed.dim() < 4 or packed.shape[axis] != 3 - alone:
        raise ValueError(f"{name} has shape {list(packed.shape)}; its axis {axis} must have size {3 - alone}")
    return dict(zip("qkv", (*given, *packed.unbind(axis)), strict=True))
